// Only for CDNA, and only for whole tiles: bounds checks would not fit in the registers.
#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_KERNELS_gemm_portable_large(X)                          \
  WF_PORTABLE(X, large_dd, kLarge, kAligned, false, false, false) \
  WF_PORTABLE(X, large_dl, kLarge, kAligned, false, true, false)  \
  WF_PORTABLE(X, large_ll, kLarge, kAligned, true, true, false)
// clang-format on
