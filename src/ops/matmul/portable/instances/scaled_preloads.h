// Only for gfx950, whose usual preload is 4.
#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_SCALED_PRELOADS(X, tokens)       \
  WF_SCALED_COMMON(X, tokens, _preload0, 0) \
  WF_SCALED_COMMON(X, tokens, _preload2, 2) \
  WF_SCALED_COMMON(X, tokens, _preload8, 8)

#define WF_KERNELS_gemm_scaled_preloads(X)            \
  WF_SCALED_PRELOADS(X, 16) WF_SCALED_PRELOADS(X, 32) \
  WF_SCALED_PRELOADS(X, 64) WF_SCALED_PRELOADS(X, 128)
// clang-format on
