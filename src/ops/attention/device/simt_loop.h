// The attention loop that needs no matrix instructions, and takes any type and head size.
#pragma once

#include "ops/attention/device/kernel.h"
#include "ops/common/device/octet.h"

namespace wavefit {

// A few neighbouring lanes share a position, with eight elements each, and keep a softmax of their
// own. kernel.h says what a loop does.
template <AttentionVariant V>
class SimtAttentionLoop {
  using T = Storage<V.type>;
  static constexpr int kHeads = V.heads;
  static constexpr int kUnroll = !V.aligned ? 1 : sizeof(T) == 4 ? 2 : 4;  // positions in flight

 public:
  WF_DEVICE explicit SimtAttentionLoop(const AttentionParams& p) : lanes_(p.padded_size / 8) {
    WF_UNROLL
    for (float& largest : largest_) largest = kNoScore;
  }

  [[nodiscard]] WF_DEVICE int warp_positions() const { return kWarpSize / lanes_ * kUnroll; }

  WF_DEVICE void load(const AttentionParams& p, const T* keys, const T* values, int first,
                      int end) {
    first += lane() / lanes_ * kUnroll;
    count_ = end - first;
    WF_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      const int position = min(first + u, end - 1);
      k_[u] = Octet<T>::template load<V.aligned>(keys + position * p.k_cache.position_stride, 1,
                                                 element(), p.head_size);
      v_[u] = Octet<T>::template load<V.aligned>(values + position * p.v_cache.position_stride, 1,
                                                 element(), p.head_size);
    }
  }

  WF_DEVICE void read_queries(const AttentionSharedMap& map, int /*heads*/) {
    WF_UNROLL
    for (int head = 0; head < kHeads; ++head)
      queries_[head] = read_octet(map.head(head) + 4 * element());
  }

  WF_DEVICE void add(float scale) {
    float scores[kHeads][kUnroll] = {};
    WF_UNROLL
    for (int i = 0; i < kUnroll * 8; ++i) {
      WF_UNROLL
      for (int head = 0; head < kHeads; ++head)
        scores[head][i / 8] =
            isa::fma(queries_[head][i % 8], k_[i / 8][i % 8], scores[head][i / 8]);
    }
    WF_NO_UNROLL
    for (int mask = 1; mask < lanes_; mask *= 2) {
      WF_UNROLL
      for (int i = 0; i < kHeads * kUnroll; ++i) {
        float& score = scores[i / kUnroll][i % kUnroll];
        score += isa::shuffle_xor(score, mask);
      }
    }
    WF_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      float largest = largest_[head];
      WF_UNROLL
      for (int u = 0; u < kUnroll; ++u)
        largest = max(largest, u < count_ ? scores[head][u] * scale : kNoScore);
      rescale(head, largest);
      WF_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        const float weight = u < count_ ? isa::exp2(scores[head][u] * scale - largest) : 0.0F;
        total_[head] += weight;
        WF_UNROLL
        for (int i = 0; i < 8; ++i) sums_[head][i] = isa::fma(weight, v_[u][i], sums_[head][i]);
      }
    }
  }

  WF_DEVICE void store(const AttentionSharedMap& map, int warp, int heads) {
    WF_NO_UNROLL
    for (int mask = lanes_; mask < kWarpSize; mask *= 2) {
      WF_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        rescale(head, max(largest_[head], isa::shuffle_xor(largest_[head], mask)));
        total_[head] += isa::shuffle_xor(total_[head], mask);
        WF_UNROLL
        for (float& sum : sums_[head]) sum += isa::shuffle_xor(sum, mask);
      }
    }
    WF_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      if (lane() >= lanes_ || head >= heads) continue;
      const float* sums = sums_[head];
      WF_UNROLL
      for (int i = 0; i < 8; i += 4) {
        isa::store_shared(map.partial(warp, head) + 4 * (element() + i),
                          Vector<float, 4>{{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}});
      }
      if (lane() == 0)
        isa::store_shared(map.state(warp, head), Vector<float, 2>{{largest_[head], total_[head]}});
    }
  }

 private:
  WF_DEVICE static int lane() { return isa::thread_x() % kWarpSize; }
  [[nodiscard]] WF_DEVICE int element() const { return 8 * (lane() & (lanes_ - 1)); }

  WF_DEVICE void rescale(int head, float largest) {
    const float kept = isa::exp2(largest_[head] - largest);
    largest_[head] = largest;
    total_[head] *= kept;
    WF_UNROLL
    for (float& sum : sums_[head]) sum *= kept;
  }

  int lanes_;
  int count_ = 0;  // of the lane's loaded positions that exist
  Octet<T> k_[kUnroll] = {};
  Octet<T> v_[kUnroll] = {};
  Octet<float> queries_[kHeads] = {};
  float largest_[kHeads];
  float total_[kHeads] = {};
  float sums_[kHeads][8] = {};
};

template <AttentionVariant V>
using SimtAttention = DecodeAttention<V, SimtAttentionLoop<V>>;

}  // namespace wavefit
