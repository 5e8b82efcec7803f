#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_KERNELS_gemm8(X)                  \
  X(gemm8_e4m3, Gemm8, ElementType::kE4m3fn) \
  X(gemm8_int8, Gemm8, ElementType::kInt8)
// clang-format on
