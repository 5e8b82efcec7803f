// An 8-bit left operand: boxes, and at the end of each slot that step's block scales.
#pragma once

#include "ops/matmul/hopper/device/boxed_left.h"
#include "ops/matmul/hopper/device/scale_feeders.h"

namespace wavefit {

template <ElementType Left, ElementType Right, bool Promotes>
struct EightBit : isa::BytePair<Left, Right> {
  static constexpr bool kPromotes = Promotes;
};

template <class T, bool MnMajor, bool Narrow>
class ScaledLeft : public BoxedLeft<T, MnMajor, Narrow> {
 public:
  static constexpr int kFeederWarps = T::kPromotes ? 2 : 1;
  using BoxedLeft<T, MnMajor, Narrow>::BoxedLeft;

  WF_DEVICE static int arrivals(const HopperParams& p) {
    if (p.shape.block_scales == BlockScales::kNone) return 1;
    return 1 + (p.shape.block_scales == BlockScales::kByColumn ? Columns::kArrivals
                                                               : RowScaleFeeder::kArrivals);
  }

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& foreseen,
                             int thread) {
    if (!T::kPromotes || isa::uniform(thread / kWarpSize) == 0)
      return BoxedLeft<T, MnMajor, Narrow>::feed(p, base, foreseen, thread);
    Ring ring = left_ring(p.shape, base);
    for_each_job(base, foreseen, [&](const GemmTile& tile) {
      if (p.shape.block_scales == BlockScales::kByColumn) {
        Columns::feed(p, tile, ring);
      } else if (p.shape.block_scales != BlockScales::kNone) {
        RowScaleFeeder::feed(p, tile, ring);
      }
    });
    isa::commit_copies();
    isa::wait_for_copies<0>();
  }

 private:
  using Columns = ColumnScaleFeeder<Narrow ? HopperTile::kNarrow : HopperTile::kWide>;
};

}  // namespace wavefit
