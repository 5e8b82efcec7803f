#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/fp32/params.h"

// clang-format off
#define WF_FP32_TILES(X, name, packed)                     \
  X(name##_m32, Gemm4Fp32, Fp32Variant{packed, 32})        \
  X(name##_m64, Gemm4Fp32, Fp32Variant{packed, 64})        \
  X(name##_m128, Gemm4Fp32, Fp32Variant{packed, 128})

#define WF_FP32_GEMMS(X) WF_FP32_TILES(X, gemm_4bit_fp32, false) WF_FP32_TILES(X, gemm_packed_fp32, true)

#define WF_KERNELS_gemm_fp32(X) WF_FP32_GEMMS(X) X(gemm_largest_scales, GemmLargestScales)
// clang-format on
