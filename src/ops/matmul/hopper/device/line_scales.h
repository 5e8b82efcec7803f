// The scales of an 8-bit product that do not vary along the depth.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/hopper/device/jobs.h"

namespace wavefit {

// Turns finished sums into a tile's values. 16-bit operands have no scales.
template <class T, int MostWidth>
class LineScales {
 public:
  WF_DEVICE void load(const HopperParams& /*p*/, const GemmTile& /*tile*/, int /*steps*/,
                      int /*first_row*/, int /*scratch*/) {}
  WF_DEVICE isa::WideAccumulators<MostWidth>& operator()(
      isa::WideAccumulators<MostWidth>& sums) const {
    return sums;
  }
};

template <isa::EightBitTypes T, int MostWidth>
class LineScales<T, MostWidth> {
 public:
  // The columns' scales go to `scratch`. The parts of an int8 sum stay exact, and get none.
  WF_DEVICE void load(const HopperParams& p, const GemmTile& tile, int steps, int first_row,
                      int scratch) {
    applies_ = steps > 0 && p.shape.block_scales == BlockScales::kNone &&
               (T::kLeft != ElementType::kInt8 || tile.partial == GemmTile::kWhole);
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
    float columns[MostWidth / kWarpSize];
    WF_UNROLL
    for (int i = 0; i < MostWidth / kWarpSize;
         ++i, source += kWarpSize * p.b_encoding.scales.row_stride)
      columns[i] = isa::load_if<float>(lane + i * kWarpSize < tile.columns, source);
    WF_UNROLL
    for (int i = 0; i < MostWidth / kWarpSize; ++i)
      isa::store_shared(scratch + 4 * (lane + i * kWarpSize), columns[i]);
    isa::warp_barrier();
  }

  // Sums that it does not apply to keep their bits.
  template <class Sum>
  WF_DEVICE isa::WideAccumulators<MostWidth> operator()(
      const isa::WideAccumulators<MostWidth, Sum>& sums) const {
    isa::WideAccumulators<MostWidth> scaled;
    WF_UNROLL
    for (int i = 0; i < MostWidth / 2; ++i) scaled.values[i] = bit_cast<float>(sums.values[i]);
    if (!applies_) return scaled;
    const int own = scratch_ + isa::fresh_lane() % 4 * 8;
    WF_UNROLL
    for (int i = 0; i < MostWidth / 2; i += 4) {
      const auto pair = isa::load_shared<Vector<float, 2>>(own + 8 * i);
      WF_UNROLL
      for (int j = 0; j < 4; ++j)
        scaled.values[i + j] =
            Epilogue::scale(static_cast<float>(sums.values[i + j]), rows_[j / 2], pair[j % 2]);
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
