// The scaled main loop's part of kernels/instances.h. A name has the tile's tokens and the
// operands' type, or the weight's and then the tokens'. On gfx942 the FP8 types are the fnuz ones.
#pragma once

// clang-format off
#define WF_SCALED(X, name, tokens, type, has_blocks, preload)                     \
  X(name, ScaledGemm<ScaledVariant{tokens, MatrixType::type, has_blocks, preload}>)

// The types that most models have.
#define WF_SCALED_COMMON(X, tokens, suffix, preload)                              \
  WF_SCALED(X, gemm_scaled_m##tokens##_e4m3##suffix, tokens, kFp8, false, preload) \
  WF_SCALED(X, gemm_scaled_m##tokens##_e4m3_blocks##suffix, tokens, kFp8, true, preload) \
  WF_SCALED(X, gemm_scaled_m##tokens##_int8##suffix, tokens, kInt8, false, preload) \
  WF_SCALED(X, gemm_scaled_m##tokens##_bf16##suffix, tokens, kBf16, false, preload)

#define WF_SCALED_TILE(X, tokens)                                                 \
  WF_SCALED_COMMON(X, tokens, , ScaledVariant::kUsualPreload)                     \
  WF_SCALED(X, gemm_scaled_m##tokens##_fp16, tokens, kFp16, false, ScaledVariant::kUsualPreload)

// The others get only the tile that suits any M fairly well.
#define WF_SCALED_RARE(X, name, type, has_blocks)                                 \
  WF_SCALED(X, gemm_scaled_m64_##name, 64, type, has_blocks, ScaledVariant::kUsualPreload)

#define WF_SCALED_PRELOADS(X, tokens)                                             \
  WF_SCALED_COMMON(X, tokens, _preload0, 0)                                       \
  WF_SCALED_COMMON(X, tokens, _preload2, 2)                                       \
  WF_SCALED_COMMON(X, tokens, _preload8, 8)

#define WF_SCALED_KERNELS(X)                                                      \
  WF_SCALED_TILE(X, 16) WF_SCALED_TILE(X, 32) WF_SCALED_TILE(X, 64) WF_SCALED_TILE(X, 128)

#define WF_SCALED_RARE_KERNELS(X)                                                 \
  WF_SCALED_RARE(X, e4m3_e5m2, kFp8Bf8, false)                                    \
  WF_SCALED_RARE(X, e5m2_e4m3, kBf8Fp8, false)                                    \
  WF_SCALED_RARE(X, e5m2, kBf8, false)                                            \
  WF_SCALED_RARE(X, e4m3_e5m2_blocks, kFp8Bf8, true)                              \
  WF_SCALED_RARE(X, e5m2_e4m3_blocks, kBf8Fp8, true)                              \
  WF_SCALED_RARE(X, e5m2_blocks, kBf8, true)                                      \
  WF_SCALED_RARE(X, int8_blocks, kInt8, true)

// Only for gfx950, whose usual preload is 4.
#define WF_SCALED_PRELOAD_KERNELS(X)                                              \
  WF_SCALED_PRELOADS(X, 16) WF_SCALED_PRELOADS(X, 32)                             \
  WF_SCALED_PRELOADS(X, 64) WF_SCALED_PRELOADS(X, 128)

#define WF_SCALED_GEMM_MODULES(Y)                    \
  Y(gemm_scaled, WF_SCALED_KERNELS)                  \
  Y(gemm_scaled_rare, WF_SCALED_RARE_KERNELS)        \
  Y(gemm_scaled_preloads, WF_SCALED_PRELOAD_KERNELS)
// clang-format on
