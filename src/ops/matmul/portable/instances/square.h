#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_KERNELS_gemm_portable_square(X)                 \
  WF_PORTABLE_ALIGNED(X, square_dd, kSquare, false, false) \
  WF_PORTABLE_ALIGNED(X, square_dl, kSquare, false, true)  \
  WF_PORTABLE_ALIGNED(X, square_ll, kSquare, true, true)
// clang-format on
