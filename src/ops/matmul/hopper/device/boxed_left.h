// The left operand as the copy engine brings it: aligned, or preshuffled.
#pragma once

#include "ops/matmul/hopper/device/boxes.h"

namespace wavefit {

template <class T, bool MnMajor, bool Narrow>
class BoxedLeft {
 public:
  static constexpr int kFeederWarps = 1;
  static constexpr int kSlotSteps = 1;
  static constexpr bool kHasMap = true;
  using Params = HopperParams;
  using Slice = isa::SharedOperand<MnMajor>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return 1; }

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& foreseen,
                             int /*thread*/) {
    BoxFeeder<Side::kLeft, MnMajor>::run(p, base, foreseen);
  }

  WF_DEVICE BoxedLeft(const HopperParams& p, int /*base*/, int warp)
      : slices_(p.a_encoding.preshuffled, HopperTile::kRows, warp / 4 * 64) {}

  [[nodiscard]] WF_DEVICE const SliceMap<MnMajor>& slices() const { return slices_; }

  WF_DEVICE void start(const HopperParams& /*p*/, const GemmTile& /*tile*/) {}

  template <int Count>
  WF_DEVICE void read(Slice (&slices)[Count], int slot, int /*step*/, int /*first_slice*/) const {
    slices_.read(slices, slot, 0);
  }

 private:
  SliceMap<MnMajor> slices_;
};

}  // namespace wavefit
