#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_KERNELS_gemm_portable_narrow(X)                                      \
  WF_PORTABLE_ALIGNED(X, narrow_dd, kNarrow, false, false)                      \
  WF_PORTABLE_ALIGNED(X, narrow_ld, kNarrow, true, false)                       \
  WF_PORTABLE(X, narrow_dd_realigning, kNarrow, kUnaligned, false, false, true) \
  WF_PORTABLE(X, narrow_ld_realigning, kNarrow, kUnaligned, true, false, true)
// clang-format on
