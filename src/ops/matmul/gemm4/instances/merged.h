// The kernels that take several weights. The search needs each method's tiles narrowest first.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/gemm4/config.h"

// clang-format off
#define WF_KERNELS_gemm4_merged_wgmma(X)                                                                \
  WF_FOR_16_BIT(X, gemm4_merged_wgmma_m8, WgmmaKernel, Gemm4Variant, Gemm4Method::kWgmma, 8, 0, true)   \
  WF_FOR_16_BIT(X, gemm4_merged_wgmma_m16, WgmmaKernel, Gemm4Variant, Gemm4Method::kWgmma, 16, 0, true) \
  WF_FOR_16_BIT(X, gemm4_merged_wgmma_m32, WgmmaKernel, Gemm4Variant, Gemm4Method::kWgmma, 32, 0, true) \
  WF_FOR_16_BIT(X, gemm4_merged_wgmma_m64, WgmmaKernel, Gemm4Variant, Gemm4Method::kWgmma, 64, 0, true)

#define WF_KERNELS_gemm4_merged_mma(X)                                                            \
  WF_FOR_16_BIT(X, gemm4_merged_mma_m8, MmaKernel, Gemm4Variant, Gemm4Method::kMma, 8, 0, true)   \
  WF_FOR_16_BIT(X, gemm4_merged_mma_m16, MmaKernel, Gemm4Variant, Gemm4Method::kMma, 16, 0, true) \
  WF_FOR_16_BIT(X, gemm4_merged_mma_m32, MmaKernel, Gemm4Variant, Gemm4Method::kMma, 32, 0, true)

#define WF_KERNELS_gemm4_merged_simt(X)                                                              \
  WF_FOR_FLOATS(X, gemm4_merged_simt_m1, SimtKernel, Gemm4Variant, Gemm4Method::kSimt, 1, 1, true) \
  WF_FOR_FLOATS(X, gemm4_merged_simt_m4, SimtKernel, Gemm4Variant, Gemm4Method::kSimt, 4, 1, true)
// clang-format on
