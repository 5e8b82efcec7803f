// Attention for one new token of each sequence, over a KV cache that the token joins.
#pragma once

#include "core/arithmetic.h"
#include "core/matrix.h"
#include "ops/common/prefetch.h"

namespace wavefit {

inline constexpr int kMaxHeadSize = 256;
inline constexpr int kMaxCacheLength = 1 << 30;
inline constexpr int kMaxAttentionHeads = 1 << 22;  // of all sequences together

// [batch, KV heads, capacity, head size], whose last axis is contiguous.
struct KvCache {
  void* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t position_stride;

  template <class T>
  [[nodiscard]] WF_HOST_DEVICE T* at(int batch, int head, int position) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride +
           position * position_stride;
  }
};

struct IntVector {
  const int32_t* data;  // on the device
  int64_t stride;
};

struct AttentionSizes {
  FloatType type;
  int batch;
  int heads;
  int kv_heads;
  int group;  // query heads for each KV head
  int head_size;
  int span;  // the most positions that a token sees: the cache's capacity, or a shorter window
};

struct AttentionOperands : AttentionSizes {
  MatrixStack q;  // [batch, heads, head size], like the next three
  MatrixStack k;
  MatrixStack v;
  MatrixStack out;
  KvCache k_cache;
  KvCache v_cache;
  IntVector positions;  // of the new token in the cache
  IntVector starts;     // the first position that is not padding; null data means 0
  Matrix cos;           // [batch, head size]; null data means no rotary embedding
  Matrix sin;
  Matrix q_norm;  // [1, head size]: an RMSNorm's weight, before the rotation; null data means none
  Matrix k_norm;
  int capacity;
  float scale;
  float eps;

  // The token always sees itself.
  [[nodiscard]] WF_HOST_DEVICE int first_seen(int position, int start) const {
    return clamp(start, max(position + 1 - span, 0), position);
  }
};

struct AttentionParams : AttentionOperands {
  int padded_size;  // of a head: a power of two, at least 8
  int head_tiles;   // workgroups that share a KV head's queries
  int splits;       // of the positions
  float* partials;  // [batch * heads, splits, padded_size + 4]: the sums, then the softmax's state
  Prefetch prefetch;

  [[nodiscard]] WF_HOST_DEVICE float* partial(int64_t row, int split) const {
    return partials + (row * splits + split) * (padded_size + 4);
  }
};

struct AttentionVariant {
  FloatType type;
  int heads;          // of queries in one workgroup, at most
  bool aligned;       // the cache's rows start on 16 bytes and have a multiple of 8 elements
  int head_size = 0;  // of a kernel on mma.sync; the others take any

  bool operator==(const AttentionVariant&) const = default;

  // As many as the registers allow.
  [[nodiscard]] WF_HOST_DEVICE constexpr int warps() const {
    return head_size > 0 ? 12 : (heads > 1 ? 8 : 16);
  }
};

// Shared memory holds the new token's queries, key and value, and then the partials of each warp.
struct AttentionSharedMap {
  int heads;
  int padded_size;
  int base = 0;

  [[nodiscard]] WF_HOST_DEVICE constexpr int head(int index) const {
    return base + 4 * index * (padded_size + 4);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int partial(int warp, int query) const {
    return head(heads + 2 + warp * heads + query);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int state(int warp, int query) const {
    return partial(warp, query) + 4 * padded_size;
  }
};

}  // namespace wavefit
