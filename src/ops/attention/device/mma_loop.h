// The attention loop on mma.sync, for up to eight query heads of 16-bit elements.
#pragma once

#include "ops/attention/device/kernel.h"

namespace wavefit {

// A warp takes 16 positions at a time, from global memory straight into fragments. The scores are
// Q x K^T, with a head in each of the first eight rows. That is also the layout of mma_b, so the
// sums are taken transposed, as V^T x P^T. kernel.h says what a loop does.
template <AttentionVariant V>
class MmaAttentionLoop {
  using T = Storage<V.type>;
  static constexpr int kKeyVectors = V.head_size / 32;    // of one position, in one of four lanes
  static constexpr int kValueVectors = V.head_size / 64;  // in one of eight

 public:
  WF_DEVICE explicit MmaAttentionLoop(const AttentionParams& /*p*/) {}

  [[nodiscard]] WF_DEVICE static int warp_positions() { return 16; }

  // Positions past the end repeat the last, and get no weight.
  WF_DEVICE void load(const AttentionParams& p, const T* keys, const T* values, int first,
                      int end) {
    count_ = end - first;
    WF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const T* key = keys + min(first + 8 * half + quad(), end - 1) * p.k_cache.position_stride;
      WF_UNROLL
      for (int i = 0; i < kKeyVectors; ++i)
        k_[half][i] = isa::load_once(true, key + 32 * i + 8 * member());
    }
    WF_UNROLL
    for (int own = 0; own < 4; ++own) {
      const T* value = values + min(first + position_of(own), end - 1) * p.v_cache.position_stride;
      WF_UNROLL
      for (int i = 0; i < kValueVectors; ++i)
        v_[own][i] = isa::load_once(true, value + 64 * i + 8 * quad());
    }
  }

  // They take the order of the keys' elements.
  WF_DEVICE void read_queries(const AttentionSharedMap& map, int heads) {
    WF_UNROLL
    for (int i = 0; i < kKeyVectors; ++i) {
      const Octet<float> eight =
          read_octet(map.head(min(quad(), heads - 1)) + 4 * (32 * i + 8 * member()));
      WF_UNROLL
      for (int j = 0; j < 4; ++j) q_[i][j] = isa::round_pair<T>(eight[2 * j], eight[2 * j + 1]);
    }
  }

  WF_DEVICE void add(float scale) {
    Vector<float, 4> tiles[2] = {};
    WF_UNROLL
    for (int word = 0; word < 4 * kKeyVectors; word += 2) {
      const int i = word / 4;
      const int j = word % 4;
      WF_UNROLL
      for (int half = 0; half < 2; ++half)
        isa::mma_16x8x16<T>(tiles[half], {{q_[i][j], 0, q_[i][j + 1], 0}}, k_[half][i][j],
                            k_[half][i][j + 1]);
    }
    float scores[4];
    float largest = largest_;
    WF_UNROLL
    for (int own = 0; own < 4; ++own) {
      scores[own] = position_of(own) < count_ ? tiles[own / 2][own % 2] * scale : kNoScore;
      largest = max(largest, scores[own]);
    }
    largest = max(largest, isa::shuffle_xor(largest, 1));
    largest = max(largest, isa::shuffle_xor(largest, 2));
    const float kept = isa::exp2(largest_ - largest);
    largest_ = largest;
    total_ *= kept;
    WF_UNROLL
    for (float& score : scores) total_ += score = isa::exp2(score - largest);
    add_values(isa::round_pair<T>(scores[0], scores[1]), isa::round_pair<T>(scores[2], scores[3]),
               kept);
  }

  WF_DEVICE void store(const AttentionSharedMap& map, int warp, int heads) {
    total_ += isa::shuffle_xor(total_, 1);
    total_ += isa::shuffle_xor(total_, 2);
    if (member() == 0 && quad() < heads)
      isa::store_shared(map.state(warp, quad()), Vector<float, 2>{{largest_, total_}});
    WF_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const int head = 2 * member() + odd;
      if (head >= heads) continue;
      WF_UNROLL
      for (int word = 0; word < 4 * kValueVectors; word += 2) {
        const int element = word / 4 * 64 + 8 * quad() + word % 4 * 2;
        isa::store_shared(map.partial(warp, head) + 4 * element,
                          Vector<float, 4>{{sums_[word][odd], sums_[word][odd + 2],
                                            sums_[word + 1][odd], sums_[word + 1][odd + 2]}});
      }
    }
  }

 private:
  WF_DEVICE static int quad() { return isa::thread_x() % kWarpSize / 4; }
  WF_DEVICE static int member() { return isa::thread_x() % 4; }

  // Of the four whose scores and values a lane holds.
  WF_DEVICE static int position_of(int own) { return own / 2 * 8 + 2 * member() + own % 2; }

  // Each word of a value makes one MMA: its low element is a row of the upper eight, and its high
  // one of the lower eight. A lane's sums are of other heads than its scores.
  WF_DEVICE void add_values(uint32_t first_weights, uint32_t last_weights, float kept) {
    const float factors[] = {isa::shuffle(kept, 8 * member()),
                             isa::shuffle(kept, 8 * member() + 4)};
    WF_UNROLL
    for (int word = 0; word < 4 * kValueVectors; ++word) {
      Words<4> a;
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        sums_[word][i] *= factors[i % 2];
        a[i] =
            isa::permute_bytes(v_[i / 2 * 2][word / 4][word % 4],
                               v_[i / 2 * 2 + 1][word / 4][word % 4], i % 2 == 0 ? 0x5410 : 0x7632);
      }
      isa::mma_16x8x16<T>(sums_[word], a, first_weights, last_weights);
    }
  }

  int count_ = 0;  // of the loaded positions that exist
  Words<4> q_[kKeyVectors] = {};
  Words<4> k_[2][kKeyVectors] = {};
  Words<4> v_[4][kValueVectors] = {};
  Vector<float, 4> sums_[4 * kValueVectors] = {};
  float largest_ = kNoScore;
  float total_ = 0.0F;  // of the lane's own positions
};

template <AttentionVariant V>
using MmaAttention = DecodeAttention<V, MmaAttentionLoop<V>>;

}  // namespace wavefit
