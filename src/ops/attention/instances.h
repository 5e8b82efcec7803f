#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_ATTENTION(X)                                                            \
  WF_FOR_FLOATS(X, attention_h1, DecodeAttention, AttentionVariant, 1, true)       \
  WF_FOR_16_BIT(X, attention_h4, DecodeAttention, AttentionVariant, 4, true)       \
  WF_FOR_FLOATS(X, attention_unaligned, DecodeAttention, AttentionVariant, 1, false)

#define WF_ATTENTION_REDUCE(X) WF_FOR_FLOATS(X, attention_reduce, ByType<AttentionReduce>::For, FloatType)

#define WF_KERNELS_attention(X) WF_ATTENTION(X) WF_ATTENTION_REDUCE(X)
// clang-format on
