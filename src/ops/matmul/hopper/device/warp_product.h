// The steps of a narrow tile whose left operand comes through registers. With so few columns, each
// warp is quicker on its own with mma.sync than in step with three others.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/hopper/device/ring.h"

namespace wavefit {

template <class T, class Left>
class WarpProduct {
 public:
  using Sums = isa::WideAccumulators<HopperTile::kNarrow>;

  WF_DEVICE static void add(Sums& sums, int columns, Left& source, Ring& mma_a, Ring& mma_b,
                            Held& held, int steps) {
    const int row = held.lane % 8;
    const int own = isa::pinned(row * kBoxRowBytes + (held.lane / 8 ^ row) * 16);
    WF_NO_UNROLL
    for (int first_step = 0; first_step < steps; first_step += Left::kSlotSteps, mma_a.advance()) {
      mma_a.wait_until_full();
      held.mma_a = mma_a.empty();
      WF_UNROLL
      for (int step = 0; step < Left::kSlotSteps; ++step) {
        if (first_step + step >= steps) break;
        Half halves[2];
        WF_UNROLL
        for (int i = 0; i < 2; ++i) {
          if constexpr (kScalesSums) {
            halves[i].scales = source.read_unscaled(halves[i].slices, mma_a.slot(), step, i);
          } else {
            source.read(halves[i].slices, mma_a.slot(), step, 2 * i);
          }
        }
        mma_b.wait_until_full();
        WF_UNROLL
        for (int column = 0; column < HopperTile::kNarrow; column += 8) {
          if (column > 0 && column >= columns) break;
          WF_UNROLL
          for (int i = 0; i < 2; ++i)
            add_half(sums.values + column / 2, halves[i],
                     mma_b.slot() + column * kBoxRowBytes + (own ^ 64 * i));
        }
        held.mma_b = mma_b.empty();
        isa::warp_barrier();
        held.release(step == Left::kSlotSteps - 1 || first_step + step == steps - 1);
        mma_b.advance();
      }
    }
  }

 private:
  // Where a row's scale holds along the depth, a few sums are cheaper to scale than every weight.
  static constexpr bool kScalesSums = requires { requires Left::kHasRowScales; };

  struct Half {
    Words<4> slices[2];
    Vector<float, 2> scales;  // of the lane's two rows
  };

  // For eight columns, of which this lane names one's 16 bytes at `address`.
  WF_DEVICE static void add_half(float* sums, const Half& half, int address) {
    const Words<4> mma_b = isa::load_matrices(address);
    Vector<float, 4> four = {};
    if constexpr (!kScalesSums) four = {{sums[0], sums[1], sums[2], sums[3]}};
    WF_UNROLL
    for (int i = 0; i < 2; ++i)
      isa::mma_16x8x16<T>(four, half.slices[i], mma_b[2 * i], mma_b[2 * i + 1]);
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      sums[i] = kScalesSums ? isa::fma(four[i], half.scales[i / 2], sums[i]) : four[i];
  }
};

}  // namespace wavefit
