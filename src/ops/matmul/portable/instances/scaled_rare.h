// The rare types get only the tile that suits any M fairly well.
#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_SCALED_RARE(X, name, type, has_blocks) \
  WF_SCALED(X, gemm_scaled_m64_##name, 64, type, has_blocks, ScaledVariant::kUsualPreload)

#define WF_KERNELS_gemm_scaled_rare(X)               \
  WF_SCALED_RARE(X, e4m3_e5m2, kFp8Bf8, false)       \
  WF_SCALED_RARE(X, e5m2_e4m3, kBf8Fp8, false)       \
  WF_SCALED_RARE(X, e5m2, kBf8, false)               \
  WF_SCALED_RARE(X, e4m3_e5m2_blocks, kFp8Bf8, true) \
  WF_SCALED_RARE(X, e5m2_e4m3_blocks, kBf8Fp8, true) \
  WF_SCALED_RARE(X, e5m2_blocks, kBf8, true)         \
  WF_SCALED_RARE(X, int8_blocks, kInt8, true)
// clang-format on
