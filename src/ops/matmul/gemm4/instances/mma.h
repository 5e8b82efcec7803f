// The search needs each method's tiles narrowest first.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/gemm4/config.h"

// clang-format off
#define WF_GEMM4_MMA(X)                                                                      \
  WF_FOR_16_BIT(X, gemm4_mma_m8, MmaKernel, Gemm4Variant, Gemm4Method::kMma, 8)              \
  WF_FOR_16_BIT(X, gemm4_mma_m16, MmaKernel, Gemm4Variant, Gemm4Method::kMma, 16)            \
  WF_FOR_16_BIT(X, gemm4_mma_m32, MmaKernel, Gemm4Variant, Gemm4Method::kMma, 32)            \
  WF_FOR_16_BIT(X, gemm4_mma_m64, MmaKernel, Gemm4Variant, Gemm4Method::kMma, 64)            \
  WF_FOR_16_BIT(X, gemm4_mma_ragged_m8, MmaKernel, Gemm4Variant, Gemm4Method::kRaggedMma, 8) \
  WF_FOR_16_BIT(X, gemm4_mma_ragged_m32, MmaKernel, Gemm4Variant, Gemm4Method::kRaggedMma, 32)

#define WF_GEMM4_REDUCE(X) \
  WF_FOR_16_BIT(X, gemm4_join_splits, ByType<Gemm4SplitKReduce>::For, FloatType)

#define WF_KERNELS_gemm4_mma(X) WF_GEMM4_MMA(X) WF_GEMM4_REDUCE(X)
// clang-format on
