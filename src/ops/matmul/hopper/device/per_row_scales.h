// The scales of an 8-bit GEMM that are constant along K.
#pragma once

#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

// Applies the scales to finished accumulators. 16-bit operands have none.
template <class T, int MaxWidth>
class PerRowScales {
 public:
  WF_DEVICE void load(const HopperParams& /*p*/, const GemmTile& /*tile*/, int /*k_blocks*/,
                      int /*first_row*/, int /*scratch*/) {}
  WF_DEVICE isa::WideAccumulators<MaxWidth>& operator()(
      isa::WideAccumulators<MaxWidth>& acc) const {
    return acc;
  }
};

template <isa::EightBitTypes T, int MaxWidth>
class PerRowScales<T, MaxWidth> {
 public:
  // The columns' scales go to `scratch`. int8 partials stay exact, and get none.
  WF_DEVICE void load(const HopperParams& p, const GemmTile& tile, int k_blocks, int first_row,
                      int scratch) {
    applies_ = k_blocks > 0 && p.shape.block_scales == BlockScales::kNone &&
               (T::kTypeA != ElementType::kInt8 || tile.partial == GemmTile::kWhole);
    scratch_ = scratch;
    if (!applies_) return;
    const int lane = isa::fresh_lane();
    WF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane / 4;
      rows_[half] =
          isa::load_if<float>(row < tile.rows, p.a_encoding.scale(tile.batch, tile.row + row, 0));
    }
    const float* source = p.b_encoding.scale(tile.batch, tile.column + lane, 0);
    float columns[MaxWidth / kWarpSize];
    WF_UNROLL
    for (int i = 0; i < MaxWidth / kWarpSize;
         ++i, source += kWarpSize * p.b_encoding.scales.row_stride)
      columns[i] = isa::load_if<float>(lane + i * kWarpSize < tile.columns, source);
    WF_UNROLL
    for (int i = 0; i < MaxWidth / kWarpSize; ++i)
      isa::store_shared(scratch + 4 * (lane + i * kWarpSize), columns[i]);
    isa::warp_barrier();
  }

  // Where no scale applies, the accumulators keep their bits.
  template <class Acc>
  WF_DEVICE isa::WideAccumulators<MaxWidth> operator()(
      const isa::WideAccumulators<MaxWidth, Acc>& acc) const {
    isa::WideAccumulators<MaxWidth> scaled;
    WF_UNROLL
    for (int i = 0; i < MaxWidth / 2; ++i) scaled.values[i] = bit_cast<float>(acc.values[i]);
    if (!applies_) return scaled;
    const int own = scratch_ + isa::fresh_lane() % 4 * 8;
    WF_UNROLL
    for (int i = 0; i < MaxWidth / 2; i += 4) {
      const auto pair = isa::load_shared<Vector<float, 2>>(own + 8 * i);
      WF_UNROLL
      for (int j = 0; j < 4; ++j)
        scaled.values[i + j] =
            Epilogue::scale(static_cast<float>(acc.values[i + j]), rows_[j / 2], pair[j % 2]);
    }
    isa::warp_barrier();
    return scaled;
  }

 private:
  bool applies_ = false;
  int scratch_ = 0;
  float rows_[2] = {};
};

}  // namespace wavefit
