#pragma once

#include "ops/matmul/hopper/instances/forms.h"

// clang-format off
#define WF_KERNELS_hopper_shifted(X) \
  WF_HOPPER_FORMS(X, gemm_hopper_shifted, ShiftedLoaderA, kShifted, d, false)
// clang-format on
