#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_SIMT_ATTENTION(X)                                                       \
  WF_FOR_FLOATS(X, attention_h1, SimtAttention, AttentionVariant, 1, true)         \
  WF_FOR_16_BIT(X, attention_h4, SimtAttention, AttentionVariant, 4, true)         \
  WF_FOR_FLOATS(X, attention_unaligned, SimtAttention, AttentionVariant, 1, false)

#define WF_ATTENTION_REDUCE(X) \
  WF_FOR_FLOATS(X, attention_reduce, ByType<AttentionReduce>::For, FloatType)

#define WF_KERNELS_attention(X) WF_SIMT_ATTENTION(X) WF_ATTENTION_REDUCE(X)

#define WF_KERNELS_attention_mma(X)                                                \
  WF_FOR_16_BIT(X, attention_mma_d64, MmaAttention, AttentionVariant, 8, true, 64) \
  WF_FOR_16_BIT(X, attention_mma_d128, MmaAttention, AttentionVariant, 8, true, 128)
// clang-format on
