// What the loops share that load both operands of mma.sync straight into registers. The weight
// takes the 16-row side, so a lane has rows r and r + 8 of both strips, and one token of each
// eight.
//
// A lane holds neighbours along K where the instruction expects another order. That is harmless,
// because both operands have it.
#pragma once

#include "ops/matmul/packed/device/kernel.h"

namespace wavefit::moe {

template <class T, int Tokens>
class DirectLoop : public WarpLoop<Tokens> {
 protected:
  static constexpr int kStrips = StripTile::kStrips;
  static constexpr int kRows = 2 * kStrips;  // of one lane
  static constexpr int kTokenTiles = Tokens / 8;
  using Accumulators = Vector<float, 4>[kStrips][kTokenTiles];

  WF_DEVICE DirectLoop(const PackedParams& p, const PackedWork& work)
      : lane_(isa::thread_x()), k_(p.matmul.k) {
    WF_UNROLL
    for (int t = 0; t < kTokenTiles; ++t) {
      const int token = min(8 * t + lane_ / 4, work.tokens - 1);
      tokens_[t] = p.matmul.mma_b.at<const T>(0, work.token_row(token), 0);
    }
  }

  // Among its expert's. Rows past the last repeat it.
  [[nodiscard]] WF_DEVICE int row_of(const PackedWork& work, int i) const {
    const PackedWeight& sizes = *work.weights[0];
    const int strip = work.strips[i / 2] - work.batch * sizes.strips;
    return min(strip * packed::kStripRows + i % 2 * 8 + lane_ / 4, sizes.rows - 1);
  }

  // `pairs` has eight values of each of the lane's rows, from `k` on. Past K they must be finite.
  WF_DEVICE void multiply(Accumulators& sums, const Words<4> (&pairs)[kRows], int k) const {
    WF_UNROLL
    for (int t = 0; t < kTokenTiles; ++t) {
      const auto b = isa::load_if<Words<4>>(k < k_, tokens_[t] + k);
      WF_UNROLL
      for (int i = 0; i < 2 * kStrips; ++i) {
        const Words<4>& upper = pairs[i % kStrips * 2];
        const Words<4>& lower = pairs[i % kStrips * 2 + 1];
        const int word = i / kStrips * 2;
        isa::mma_16x8x16<T>(sums[i % kStrips][t],
                            {{upper[word], lower[word], upper[word + 1], lower[word + 1]}}, b[word],
                            b[word + 1]);
      }
    }
  }

  WF_DEVICE void add_scaled(const Accumulators& sums, const float (&scales)[kRows]) {
    WF_UNROLL
    for (int i = 0; i < kStrips * kTokenTiles * 4; ++i) {
      const int s = i / (4 * kTokenTiles);
      const int t = i / 4 % kTokenTiles;
      acc_[s][t][i % 4] = isa::fma(sums[s][t][i % 4], scales[2 * s + i % 4 / 2], acc_[s][t][i % 4]);
    }
  }

  WF_DEVICE void store(int memory) const {
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) store_strip(acc_[s], {{1.0F, 1.0F}}, s, lane_, memory);
  }

  int lane_;
  Accumulators acc_ = {};

 private:
  int k_;
  const T* tokens_[kTokenTiles];
};

}  // namespace wavefit::moe
