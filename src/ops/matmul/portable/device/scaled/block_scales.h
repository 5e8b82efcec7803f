// Takes a step's block scales through shared memory, and applies them to a block's sums.
#pragma once

#include "ops/matmul/common/device/tile.h"
#include "ops/matmul/portable/device/scaled/fragments.h"

namespace wavefit::scaled {

// A thread brings the product of one token's scale and one block's of the weight. Their order is
// [block of rows, block of the depth, token], and spare threads bring copies that nothing reads.
template <ScaledShape S>
class BlockScales {
 public:
  static constexpr int kBlocks = S.depth() / kScaleBlock;

  // It loads those of the step that begins at `depth`, which may lack a block.
  WF_DEVICE BlockScales(const GemmParams& p, const GemmTile& tile, const Seat& seat, int depth)
      : weight_step_(kBlocks * p.a_encoding.scales.column_stride),
        token_step_(kBlocks * p.b_encoding.scales.column_stride),
        written_(kStart + 4 * seat.thread),
        read_(kStart + 4 * (seat.first_row / kScaleBlock * kBlocks * kTokens +
                            Sums::column_of(seat.lane, 0))) {
    const int token = min(seat.thread % kTokens, tile.columns - 1);
    const int row = min(seat.thread / (kBlocks * kTokens) * kScaleBlock, tile.rows - 1);
    const int block = depth / kScaleBlock + seat.thread / kTokens % kBlocks;
    weight_ = p.a_encoding.scale(tile.batch, tile.row + row, block);
    token_ = p.b_encoding.scale(tile.batch, tile.column + token, block);
    const bool exists = block * kScaleBlock < tile.k_end;
    of_weight_ = isa::load<float>(exists ? weight_ : isa::zeros());
    of_token_ = isa::load<float>(exists ? token_ : isa::zeros());
  }

  WF_DEVICE void load_previous(bool exists) {
    weight_ -= exists ? weight_step_ : 0;
    token_ -= exists ? token_step_ : 0;
    of_weight_ = isa::load<float>(weight_);
    of_token_ = isa::load<float>(token_);
  }

  WF_DEVICE void deposit(int buffer) const {
    constexpr float kFactor = widening_factor(S);
    isa::store_shared(buffer + written_, of_weight_ * of_token_ * kFactor);
  }

  // A block's sums for one fragment of tokens, and the scales of the lane's own tokens.
  struct Part {
    using Sums = ProductSums<S>;
    static constexpr int kGroups = S.target.has_mma() ? 2 : 1;
    using Neighbours = Vector<float, Sums::kNeighbours>;

    template <class Totals>
    WF_DEVICE void add_to(Totals (&totals)[WaveSums<S>::kDown]) const {
      WF_UNROLL
      for (int row = 0; row < WaveSums<S>::kDown; ++row) {
        WF_UNROLL
        for (int i = 0; i < Sums::kCount; ++i) {
          const float scale = scales[i * kGroups / Sums::kCount][i % Sums::kNeighbours];
          const float total = isa::fma(static_cast<float>(sums[row][i]), scale, totals[row][i]);
          // Or the compilers leave all of a step's additions to its end.
          totals[row][i] = bit_cast<float>(isa::opaque(bit_cast<uint32_t>(total)));
        }
      }
    }

    Sums sums[WaveSums<S>::kDown];
    Neighbours scales[kGroups];
  };

  // Blocks count from the step's end.
  WF_DEVICE void begin(Part& part, int buffer, int block, int fragment) const {
    part = {};
    const int first = (kBlocks - 1 - block) * kTokens + fragment * ScaledShape::kFragmentLines;
    WF_UNROLL
    for (int i = 0; i < Part::kGroups; ++i)
      part.scales[i] =
          isa::load_shared<typename Part::Neighbours>(buffer + read_ + 4 * (first + 8 * i));
  }

 private:
  using Sums = ProductSums<S>;
  static constexpr int kTokens = S.variant.tokens;
  static constexpr int kStart = S.block_scales();
  static_assert(ceil_div(S.rows(), kScaleBlock) * kBlocks * kTokens <= S.threads());

  const float* weight_;
  const float* token_;
  int64_t weight_step_;
  int64_t token_step_;
  int written_;
  int read_;
  float of_weight_;
  float of_token_;
};

struct NoBlockScales {
  struct Part {};

  WF_DEVICE NoBlockScales(const GemmParams& /*p*/, const GemmTile& /*tile*/, const Seat& /*seat*/,
                          int /*depth*/) {}
  WF_DEVICE void load_previous(bool /*exists*/) {}
  WF_DEVICE void deposit(int /*buffer*/) const {}
};

}  // namespace wavefit::scaled
