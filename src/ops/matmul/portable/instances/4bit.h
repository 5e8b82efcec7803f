#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_KERNELS_gemm_portable_4bit(X)                                \
  WF_PORTABLE(X, square_dd_4bit, kSquare, kFourBit, false, false, true) \
  WF_PORTABLE(X, square_dl_4bit, kSquare, kFourBit, false, true, true)  \
  WF_PORTABLE(X, square_ld_4bit, kSquare, kFourBit, true, false, true)  \
  WF_PORTABLE(X, square_ll_4bit, kSquare, kFourBit, true, true, true)   \
  WF_PORTABLE(X, narrow_dd_4bit, kNarrow, kFourBit, false, false, true) \
  WF_PORTABLE(X, narrow_ld_4bit, kNarrow, kFourBit, true, false, true)
// clang-format on
