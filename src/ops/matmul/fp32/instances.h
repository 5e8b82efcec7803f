#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_KERNELS_gemm_fp32(X) \
  X(gemm_4bit_fp32, Gemm4Fp32, Dequant)         \
  X(gemm_packed_fp32, Gemm4Fp32, PackedDequant) \
  X(gemm_largest_scales, GemmLargestScales)
// clang-format on
