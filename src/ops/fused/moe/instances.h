#pragma once

#include "formats/packed.h"
#include "ops/common/instances.h"

// clang-format off
#define WF_MOE_ROWS(X, name, Task) WF_FOR_FLOATS(X, moe_##name, moe::RowKernel<moe::Task>::For, FloatType)

#define WF_MOE_ROUND(X) WF_FOR_16_BIT(X, moe_round, ByType<moe::RoundRows>::For, FloatType)

#define WF_KERNELS_moe_rows(X)                                           \
  WF_MOE_ROUND(X) WF_MOE_ROWS(X, sum_slots, SumSlots)                    \
  X(moe_sort, moe::Sort)                                                 \
  X(moe_scatter, moe::RowKernel<moe::Scatter>::For, FloatType::kBf16)    \
  WF_MOE_ROWS(X, activate, Activate) WF_MOE_ROWS(X, sum, Sum)            \
  WF_MOE_ROWS(X, activate_backward, ActivateBackward) WF_MOE_ROWS(X, sum_experts, SumExperts)

#define WF_MOE_FEW(X, name, Kernel, layout, code, tokens) \
  WF_FOR_16_BIT(X, moe_##name##_m##tokens, moe::Kernel, moe::FewTokensVariant, moe::Layout::layout, code, tokens)

#define WF_MOE_MMA(X, name, ...) WF_MOE_FEW(X, name##_mma, FewTokensMma, __VA_ARGS__)

#define WF_MOE_PACKED_MMA(name, code, X) WF_MOE_MMA(X, name, kPacked, code, 8) WF_MOE_MMA(X, name, kPacked, code, 16)
#define WF_MOE_PACKED_WAVE(name, code, X) WF_MOE_FEW(X, name##_wave, FewTokensWave, kPacked, code, 16)

#define WF_KERNELS_moe_packed_mma(X) WF_FOR_PACKED_CODES(WF_MOE_PACKED_MMA, X)

#define WF_KERNELS_moe_direct_mma(X)                       \
  WF_MOE_MMA(X, codebook, kCodebook, PackedCode::kInt4, 4) \
  WF_MOE_MMA(X, dense, kDense, PackedCode::kInt4, 8)       \
  WF_MOE_MMA(X, scaled_e4m3, kE4m3, PackedCode::kInt4, 8)  \
  WF_MOE_MMA(X, scaled_int8, kInt8, PackedCode::kInt4, 8)

#define WF_MOE_HOPPER(X, name, layout, code)                                \
  WF_MOE_FEW(X, name##_hopper, FewTokensHopper, layout, PackedCode::code, 8) \
  WF_MOE_FEW(X, name##_hopper, FewTokensHopper, layout, PackedCode::code, 16)

#define WF_KERNELS_moe_hopper(X)                                                    \
  WF_MOE_HOPPER(X, int4, kPacked, kInt4) WF_MOE_HOPPER(X, mxfp4, kPacked, kMxfp4) \
  WF_MOE_HOPPER(X, nvfp4, kPacked, kNvfp4) WF_MOE_HOPPER(X, codebook, kCodebook, kInt4)

#define WF_KERNELS_moe_wave(X)                   \
  WF_FOR_PACKED_CODES(WF_MOE_PACKED_WAVE, X)     \
  WF_MOE_FEW(X, codebook_wave, FewTokensWave, kCodebook, PackedCode::kInt4, 16)
// clang-format on
