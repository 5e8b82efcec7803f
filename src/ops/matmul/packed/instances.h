#pragma once

#include "formats/packed.h"
#include "ops/common/instances.h"

// clang-format off
#define WF_PACKED_MMA(name, code, X)                                                   \
  WF_FOR_16_BIT(X, gemm_##name##_mma_m8, PackedMmaKernel, PackedVariant, code, 8)   \
  WF_FOR_16_BIT(X, gemm_##name##_mma_m16, PackedMmaKernel, PackedVariant, code, 16) \
  WF_FOR_16_BIT(X, gemm_##name##_mma_m32, PackedMmaKernel, PackedVariant, code, 32)

#define WF_KERNELS_packed_mma(X) WF_FOR_PACKED_CODES(WF_PACKED_MMA, X)

#define WF_PACKED_WAVE(name, code, X, ...)                                                                  \
  WF_FOR_16_BIT(X, gemm_##name##_wave_m16, PackedWaveKernel, PackedVariant, code, 16 __VA_OPT__(,) __VA_ARGS__) \
  WF_FOR_16_BIT(X, gemm_##name##_wave_m32, PackedWaveKernel, PackedVariant, code, 32 __VA_OPT__(,) __VA_ARGS__)

#define WF_KERNELS_packed_wave(X) \
  WF_FOR_PACKED_CODES(WF_PACKED_WAVE, X) WF_PACKED_WAVE(codebook, PackedCode::kInt4, X, true)

#define WF_PACKED_TALL(name, code, has_codebook, X) \
  WF_FOR_16_BIT(X, gemm_##name##_wave_m32_tall, PackedWaveKernel, PackedVariant, PackedCode::code, 32, has_codebook, 2)

#define WF_KERNELS_packed_wave_tall(X)                                            \
  WF_PACKED_TALL(int4, kInt4, false, X) WF_PACKED_TALL(mxfp4, kMxfp4, false, X)   \
  WF_PACKED_TALL(nvfp4, kNvfp4, false, X) WF_PACKED_TALL(codebook, kInt4, true, X)

#define WF_PACKED_SIMT(X) WF_FOR_FLOATS(X, gemm_packed_simt, ByType<PackedSimtKernel>::For, FloatType)

#define WF_KERNELS_packed_simt(X) WF_PACKED_SIMT(X) X(gemm_gather_columns, GatherColumns)
// clang-format on
