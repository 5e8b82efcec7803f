// Only for gfx950, whose large tiles are padded. These let someone time the padding.
#pragma once

#include "ops/matmul/portable/instances/forms.h"

// clang-format off
#define WF_SWIZZLED(X, name, a_mn_major, b_mn_major)                                        \
  WF_FOR_16_BIT(X, gemm_wide_##name##_swizzled, PortableGemm, TypedVariant,                 \
                PortableVariant{TileSize::kWide, OperandA::kAligned, a_mn_major, b_mn_major, \
                                false, SharedPolicy::kSwizzled})

#define WF_KERNELS_gemm_portable_swizzled(X) \
  WF_SWIZZLED(X, dd, false, false) WF_SWIZZLED(X, dl, false, true) WF_SWIZZLED(X, ll, true, true)
// clang-format on
