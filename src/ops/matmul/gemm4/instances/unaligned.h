// The search needs the tiles narrowest first.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/gemm4/config.h"

// clang-format off
#define WF_GEMM4_UNALIGNED(X)                                                                      \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m8, WgmmaKernel, Gemm4Variant, Gemm4Method::kUnaligned, 8)   \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m16, WgmmaKernel, Gemm4Variant, Gemm4Method::kUnaligned, 16) \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m32, WgmmaKernel, Gemm4Variant, Gemm4Method::kUnaligned, 32) \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m48, WgmmaKernel, Gemm4Variant, Gemm4Method::kUnaligned, 48) \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m64, WgmmaKernel, Gemm4Variant, Gemm4Method::kUnaligned, 64)

#define WF_GEMM4_UNALIGNED_REDUCE(X) \
  WF_FOR_16_BIT(X, gemm4_join_phases, ByType<Gemm4UnalignedReduce>::For, FloatType)

#define WF_KERNELS_gemm4_phased(X) \
  WF_GEMM4_UNALIGNED(X) WF_GEMM4_UNALIGNED_REDUCE(X) X(gemm4_shift_tokens, Gemm4ShiftTokens)
// clang-format on
