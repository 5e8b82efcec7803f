#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_SCALED_TILE(X, tokens)                             \
  WF_SCALED_COMMON(X, tokens, , ScaledVariant::kUsualPreload) \
  WF_SCALED(X, gemm_scaled_m##tokens##_fp16, tokens, kFp16, false, ScaledVariant::kUsualPreload)

#define WF_KERNELS_gemm_scaled(X) \
  WF_SCALED_TILE(X, 16) WF_SCALED_TILE(X, 32) WF_SCALED_TILE(X, 64) WF_SCALED_TILE(X, 128)
// clang-format on
