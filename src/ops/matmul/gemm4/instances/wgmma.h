// The search needs the tiles narrowest first.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/gemm4/config.h"

// clang-format off
#define WF_KERNELS_gemm4_wgmma(X)                                                       \
  WF_FOR_16_BIT(X, gemm4_wgmma_m8, WgmmaKernel, Gemm4Variant, Gemm4Method::kWgmma, 8)   \
  WF_FOR_16_BIT(X, gemm4_wgmma_m16, WgmmaKernel, Gemm4Variant, Gemm4Method::kWgmma, 16) \
  WF_FOR_16_BIT(X, gemm4_wgmma_m32, WgmmaKernel, Gemm4Variant, Gemm4Method::kWgmma, 32) \
  WF_FOR_16_BIT(X, gemm4_wgmma_m64, WgmmaKernel, Gemm4Variant, Gemm4Method::kWgmma, 64)
// clang-format on
