// Passes a K block's block scales through shared memory, and applies them.
#pragma once

#include "ops/matmul/common/device/tile.h"
#include "ops/matmul/portable/device/scaled/fragments.h"

namespace wavefit::scaled {

// One scale block's accumulators for a fragment of tokens, and the scales of the lane's tokens.
template <ScaledShape S>
struct PartialSums {
  using Acc = MmaAccumulators<S>;
  static constexpr int kGroups = S.target.has_mma() ? 2 : 1;
  using Scales = Vector<float, Acc::kAdjacent>;

  template <class WaveAcc>
  WF_DEVICE void add_to(WaveAcc (&acc)[WaveAccumulators<S>::kFragmentsM]) const {
    WF_UNROLL
    for (int row = 0; row < WaveAccumulators<S>::kFragmentsM; ++row) {
      WF_UNROLL
      for (int i = 0; i < Acc::kCount; ++i) {
        const float scale =
            S.variant.has_blocks ? scales[i * kGroups / Acc::kCount][i % Acc::kAdjacent] : 1.0F;
        const float sum = isa::fma(static_cast<float>(block_acc[row][i]), scale, acc[row][i]);
        // Otherwise the compilers put off all additions to the end of the K block.
        acc[row][i] = bit_cast<float>(isa::opaque(bit_cast<uint32_t>(sum)));
      }
    }
  }

  Acc block_acc[WaveAccumulators<S>::kFragmentsM];
  Scales scales[kGroups];
};

// Each thread loads one token's scale times one weight block's. Their order is [block of rows,
// block of K, token], and spare threads load copies that nothing reads.
template <ScaledShape S>
class BlockScales {
 public:
  static constexpr int kBlocks = S.block_k() / kScaleBlock;

  // Loads those of the K block that starts at `k`, which may lack a scale block.
  WF_DEVICE BlockScales(const GemmParams& p, const GemmTile& tile, const ThreadCoords& thread,
                        int k)
      : weight_stride_(kBlocks * p.a_encoding.scales.column_stride),
        token_stride_(kBlocks * p.b_encoding.scales.column_stride),
        write_(kStart + 4 * thread.index),
        read_(kStart + 4 * (thread.first_row / kScaleBlock * kBlocks * kTokens +
                            Acc::column_of(thread.lane, 0))) {
    const int token = min(thread.index % kTokens, tile.columns - 1);
    const int row = min(thread.index / (kBlocks * kTokens) * kScaleBlock, tile.rows - 1);
    const int block = k / kScaleBlock + thread.index / kTokens % kBlocks;
    weight_ = p.a_encoding.scale(tile.batch, tile.row + row, block);
    token_ = p.b_encoding.scale(tile.batch, tile.column + token, block);
    const bool exists = block * kScaleBlock < tile.k_end;
    of_weight_ = isa::load<float>(exists ? weight_ : isa::zeros());
    of_token_ = isa::load<float>(exists ? token_ : isa::zeros());
  }

  WF_DEVICE void load_previous(bool exists) {
    weight_ -= exists ? weight_stride_ : 0;
    token_ -= exists ? token_stride_ : 0;
    of_weight_ = isa::load<float>(weight_);
    of_token_ = isa::load<float>(token_);
  }

  WF_DEVICE void store(int base) const {
    constexpr float kFactor = widening_factor(S);
    isa::store_shared(base + write_, of_weight_ * of_token_ * kFactor);
  }

  using Partial = PartialSums<S>;

  // Scale blocks count from the K block's end.
  WF_DEVICE void begin(Partial& partial, int base, int block, int fragment) const {
    partial = {};
    const int first = (kBlocks - 1 - block) * kTokens + fragment * ScaledShape::kFragmentRows;
    WF_UNROLL
    for (int i = 0; i < Partial::kGroups; ++i)
      partial.scales[i] =
          isa::load_shared<typename Partial::Scales>(base + read_ + 4 * (first + 8 * i));
  }

 private:
  using Acc = MmaAccumulators<S>;
  static constexpr int kTokens = S.variant.tokens;
  static constexpr int kStart = S.block_scales();
  static_assert(ceil_div(S.rows(), kScaleBlock) * kBlocks * kTokens <= S.threads());

  const float* weight_;
  const float* token_;
  int64_t weight_stride_;
  int64_t token_stride_;
  int write_;
  int read_;
  float of_weight_;
  float of_token_;
};

template <ScaledShape S>
struct NoBlockScales {
  using Partial = PartialSums<S>;

  WF_DEVICE NoBlockScales(const GemmParams& /*p*/, const GemmTile& /*tile*/,
                          const ThreadCoords& /*thread*/, int /*k*/) {}
  WF_DEVICE void load_previous(bool /*exists*/) {}
  WF_DEVICE void store(int /*base*/) const {}
  WF_DEVICE void begin(Partial& partial, int /*base*/, int /*block*/, int /*fragment*/) const {
    partial = {};
  }
};

}  // namespace wavefit::scaled
