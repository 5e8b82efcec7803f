// The left operand as the copy engine brings it: aligned, or preshuffled.
#pragma once

#include "kernels/gemm/hopper/boxes.h"

namespace wavefit {

template <class T, bool ByLines>
class BoxedLeft {
 public:
  static constexpr int kFeederWarps = 1;
  static constexpr int kSlotSteps = 1;
  static constexpr bool kHasMap = true;
  using Slice = isa::SharedSlice<ByLines>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return 1; }

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& foreseen,
                             int /*thread*/) {
    BoxFeeder<Side::kLeft, ByLines>::run(p, base, foreseen);
  }

  // A box of cells has, for each piece of the depth, that piece of all its lines.
  WF_DEVICE BoxedLeft(const HopperParams& p, int /*base*/, int warp) {
    constexpr int kPieceStride = HopperTile::kRows * preshuffle::kPieceBytes;
    if (!ByLines && p.left_encoding.preshuffled) {
      first_ = isa::block_descriptor(warp / 4 * 64 * preshuffle::kPieceBytes, kPieceStride);
      slice_step_ = 2 * kPieceStride / 16;
    } else {
      first_ = isa::box_descriptor(warp / 4 * 64 * kBoxRowBytes);
      slice_step_ = kSliceBytes<ByLines> / 16;
    }
  }

  WF_DEVICE void start(const HopperParams& /*p*/, const GemmTile& /*tile*/) {}

  template <int Count>
  WF_DEVICE void read(Slice (&slices)[Count], int slot, int /*step*/, int /*first_slice*/) const {
    WF_UNROLL
    for (int i = 0; i < Count; ++i)
      slices[i] = {isa::moved_descriptor(first_, slot, i * slice_step_)};
  }

 private:
  uint64_t first_;  // in a slot at address 0
  int slice_step_;
};

}  // namespace wavefit
