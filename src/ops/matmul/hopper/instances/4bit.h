#pragma once

#include "ops/matmul/hopper/instances/forms.h"

// clang-format off
#define WF_KERNELS_hopper_4bit(X) \
  WF_HOPPER_FORMS(X, gemm_hopper_4bit, FourBitLoaderA, kFourBit, d, false)
// clang-format on
