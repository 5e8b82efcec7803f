// What the loops share that load both operands of mma.sync straight into registers. The weight
// takes the 16-row side, so a lane has rows r and r + 8 of both strips, and one token of each
// eight.
//
// A lane holds neighbours along K where the instruction expects another order. That is harmless,
// because both operands have it.
#pragma once

#include "ops/matmul/packed/device/kernel.h"

namespace wavefit::moe {

inline constexpr int kLaneRows = 2 * StripTile::kStrips;
using StripSums = Vector<float, 4>[StripTile::kStrips];

// Among its expert's. Rows past the last repeat it.
WF_DEVICE int lane_row(const PackedWork& work, int i) {
  const PackedWeight& sizes = *work.weights[0];
  const int strip = work.strips[i / 2] - work.batch * sizes.strips;
  return min(strip * packed::kStripRows + i % 2 * 8 + isa::thread_x() / 4, sizes.rows - 1);
}

// Tokens past the last repeat it too.
template <class T>
WF_DEVICE const T* token_at(const PackedParams& p, const PackedWork& work, int token) {
  return p.matmul.mma_b.at<const T>(0, work.token_row(min(token, work.tokens - 1)), 0);
}

// `pairs` has eight values of each of the lane's rows, and `token` the eight that they meet.
template <class T>
WF_DEVICE void multiply(StripSums& sums, const Words<4> (&pairs)[kLaneRows],
                        const Words<4>& token) {
  WF_UNROLL
  for (int i = 0; i < kLaneRows; ++i) {
    const int strip = i % StripTile::kStrips;
    const int word = i / StripTile::kStrips * 2;
    const Words<4>& upper = pairs[2 * strip];
    const Words<4>& lower = pairs[2 * strip + 1];
    isa::mma_16x8x16<T>(sums[strip], {{upper[word], lower[word], upper[word + 1], lower[word + 1]}},
                        token[word], token[word + 1]);
  }
}

WF_DEVICE void add_scaled(StripSums& acc, const StripSums& sums, const float (&scales)[kLaneRows]) {
  WF_UNROLL
  for (int i = 0; i < 2 * kLaneRows; ++i)
    acc[i / 4][i % 4] = isa::fma(sums[i / 4][i % 4], scales[i / 2], acc[i / 4][i % 4]);
}

}  // namespace wavefit::moe
