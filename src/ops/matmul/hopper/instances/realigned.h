#pragma once

#include "ops/matmul/hopper/instances/forms.h"

// clang-format off
#define WF_KERNELS_hopper_realigned(X)                                              \
  WF_HOPPER_FORMS(X, gemm_hopper_realigned, RealignedLoaderA, kRealigned, d, false) \
  WF_HOPPER_FORMS(X, gemm_hopper_realigned, RealignedLoaderA, kRealigned, l, true)
// clang-format on
