// In a portable kernel's name, the two letters are the layouts of mma_a and mma_b: d for K-major, l
// for MN-major. swap_ab gives "ld" from "dl". A scaled kernel's name has the tile's tokens and the
// operands' type, or the weight's and then the tokens'. On gfx942 the FP8 types are the fnuz ones.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/portable/scaled_config.h"

// clang-format off
#define WF_PORTABLE(X, name, size, mma_a, a_mn_major, b_mn_major, checked) \
  WF_FOR_16_BIT(X, gemm_##name, PortableGemm, TypedVariant,                \
                PortableVariant{TileSize::size, OperandA::mma_a, a_mn_major, b_mn_major, checked})

#define WF_PORTABLE_ALIGNED(X, name, size, a_mn_major, b_mn_major)    \
  WF_PORTABLE(X, name, size, kAligned, a_mn_major, b_mn_major, false) \
  WF_PORTABLE(X, name##_checked, size, kAligned, a_mn_major, b_mn_major, true)

#define WF_SCALED(X, name, tokens, type, has_blocks, preload) \
  X(name, ScaledGemm, ScaledVariant{tokens, MatrixType::type, has_blocks, preload})

// The types that most models have.
#define WF_SCALED_COMMON(X, tokens, suffix, preload)                                     \
  WF_SCALED(X, gemm_scaled_m##tokens##_e4m3##suffix, tokens, kFp8, false, preload)       \
  WF_SCALED(X, gemm_scaled_m##tokens##_e4m3_blocks##suffix, tokens, kFp8, true, preload) \
  WF_SCALED(X, gemm_scaled_m##tokens##_int8##suffix, tokens, kInt8, false, preload)      \
  WF_SCALED(X, gemm_scaled_m##tokens##_bf16##suffix, tokens, kBf16, false, preload)
// clang-format on
