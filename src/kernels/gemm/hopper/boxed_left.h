// The left operand of an aligned 16-bit product.
#pragma once

#include "kernels/gemm/hopper/boxes.h"

namespace wavefit {

template <class T, bool ByLines>
class BoxedLeft {
 public:
  static constexpr int kFeederWarps = 1;
  static constexpr int kArrivals = 1;
  static constexpr int kSlotSteps = 1;
  static constexpr bool kHasMap = true;
  using Slice = isa::SharedSlice<ByLines>;

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& foreseen,
                             int /*thread*/) {
    BoxFeeder<Side::kLeft, ByLines>::run(p, base, foreseen);
  }

  WF_DEVICE BoxedLeft(const HopperParams& /*p*/, int /*base*/, int warp)
      : offset_(warp / 4 * 64 * kBoxRowBytes) {}

  WF_DEVICE void start(const HopperParams& /*p*/, const GemmTile& /*tile*/) {}

  template <int Count, class FreeSlices>
  WF_DEVICE void read(Slice (&slices)[Count], int slot, int /*step*/, int /*first_slice*/,
                      const FreeSlices& /*free_slices*/) const {
    describe_slices(slices, slot + offset_, 0);
  }

 private:
  int offset_;
};

}  // namespace wavefit
