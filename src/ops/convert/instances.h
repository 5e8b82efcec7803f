#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_KERNELS_convert(X)    \
  X(gemm_preshuffle, Preshuffle) \
  X(convert_to_fnuz, ConvertToFnuz)
// clang-format on
