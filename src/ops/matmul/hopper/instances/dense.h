#pragma once

#include "ops/matmul/hopper/instances/forms.h"

// clang-format off
#define WF_KERNELS_hopper_dense(X)                            \
  WF_HOPPER_FORMS(X, gemm_hopper, TmaLoaderA, kTma, d, false) \
  WF_HOPPER_FORMS(X, gemm_hopper, TmaLoaderA, kTma, l, true)
// clang-format on
