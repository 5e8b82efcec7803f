// For cards whose mma.sync takes FP8. With few tokens promoting is no slower, so those tiles do.
#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_FP8_MMA(X, name, tokens, has_blocks, sums)                                  \
  X(gemm_scaled_m##tokens##_##name, ScaledGemm,                                        \
    ScaledVariant{tokens, MatrixType::kFp8, has_blocks, ScaledVariant::kUsualPreload, Fp8Mma::sums})

#define WF_FP8_MMA_TILE(X, tokens)                           \
  WF_FP8_MMA(X, promoting_e4m3, tokens, false, kPromoting)   \
  WF_FP8_MMA(X, promoting_e4m3_blocks, tokens, true, kPromoting)

// With block scales, 128 tokens would not fit in the registers.
#define WF_KERNELS_gemm_scaled_fp8_mma(X)                              \
  WF_FP8_MMA_TILE(X, 16) WF_FP8_MMA_TILE(X, 32) WF_FP8_MMA_TILE(X, 64) \
  WF_FP8_MMA(X, promoting_e4m3, 128, false, kPromoting)                \
  WF_FP8_MMA(X, fast_e4m3, 128, false, kFast)
// clang-format on
