#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_KERNELS_gemm_portable_wide(X)               \
  WF_PORTABLE_ALIGNED(X, wide_dd, kWide, false, false) \
  WF_PORTABLE_ALIGNED(X, wide_dl, kWide, false, true)  \
  WF_PORTABLE_ALIGNED(X, wide_ll, kWide, true, true)
// clang-format on
