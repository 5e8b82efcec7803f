// Only for CDNA: a tile of 256 x 256, and narrow ones for few tokens that need no split-K.
#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
// With block scales, 256 tokens would not fit in the registers.
#define WF_KERNELS_gemm_scaled_large(X)                                               \
  WF_SCALED(X, gemm_scaled_m256_e4m3, 256, kFp8, false, ScaledVariant::kUsualPreload) \
  WF_SCALED(X, gemm_scaled_m256_int8, 256, kInt8, false, ScaledVariant::kUsualPreload)

#define WF_SLICED(X, tokens, rows, name, type, has_blocks)                           \
  X(gemm_sliced_m##tokens##_n##rows##_##name, SlicedGemm,                            \
    ScaledVariant{tokens, MatrixType::type, has_blocks, ScaledVariant::kUsualPreload, Fp8Mma::kNone, rows})

#define WF_SLICED_TILE(X, tokens, rows)               \
  WF_SLICED(X, tokens, rows, e4m3, kFp8, false)       \
  WF_SLICED(X, tokens, rows, e4m3_blocks, kFp8, true) \
  WF_SLICED(X, tokens, rows, int8, kInt8, false)

#define WF_KERNELS_gemm_scaled_sliced(X)                                      \
  WF_SLICED_TILE(X, 16, 16) WF_SLICED_TILE(X, 32, 16) WF_SLICED_TILE(X, 64, 16) \
  WF_SLICED_TILE(X, 16, 32) WF_SLICED_TILE(X, 32, 32) WF_SLICED_TILE(X, 64, 32)
// clang-format on
