// The steps of a tile whose sums are promoted. The tensor cores keep few bits of an FP8 sum, so
// each step is summed afresh and added to fp32 totals, which is also where block scales come in.
//
// While one warpgroup adds, the other multiplies. They keep the tensor cores busy only if adding
// takes no longer than multiplying, so each width has a loop of its own with nothing else in it.
#pragma once

#include "ops/matmul/hopper/device/boxes.h"
#include "ops/matmul/hopper/device/step_scales.h"

namespace wavefit {

template <class T, int MostWidth, class Left>
class Promotion {
 public:
  using Totals = isa::WideAccumulators<MostWidth>;

  WF_DEVICE Promotion(const HopperShape& shape, const Left& source, const SliceMap<false>& slices,
                      Ring& mma_a, Ring& mma_b, Held& held)
      : shape_(shape),
        source_(source),
        slices_(slices),
        mma_a_(mma_a),
        mma_b_(mma_b),
        held_(held) {}

  WF_DEVICE void add(Totals& totals, int num_n16_tiles, int steps) {
    using enum BlockScales;
    if (num_n16_tiles == 0) return skip(steps);
    if (!kIntegers && shape_.block_scales == kNone) {
      add_as<kNone>(totals, num_n16_tiles, steps);
    } else if (shape_.block_scales == kByColumn) {
      add_as<kByColumn>(totals, num_n16_tiles, steps);
    } else if (!kWide || shape_.block_scales == kByRow) {
      add_as<kByRow>(totals, num_n16_tiles, steps);
    } else if constexpr (kWide) {
      add_as<kStraddling>(totals, num_n16_tiles, steps);
    }
  }

 private:
  static constexpr bool kWide = MostWidth == HopperTile::kWide;
  static constexpr bool kIntegers = T::kLeft == ElementType::kInt8;  // only with block scales

  // A wide tile has registers for the step's sums of half its columns.
  static constexpr int kMostAtOnce = min(MostWidth, 128);
  using Sums = isa::WideAccumulators<kMostAtOnce, typename T::Sum>;

  struct Step {
    SliceMap<false> mma_a;
    SliceMap<false> mma_b;
    int scales;
  };

  template <BlockScales Scales, int Least = 1>
  WF_DEVICE void add_as(Totals& totals, int num_n16_tiles, int steps) {
    constexpr PromotedLoops kLoops = {Scales, !kWide, kIntegers};
    constexpr int kWidth = kLoops.width_for(Least);
    if constexpr (kWidth < kLoops.widest()) {
      if (16 * num_n16_tiles > kWidth)
        return add_as<Scales, kWidth + 1>(totals, num_n16_tiles, steps);
    }
    add_steps<Scales, kWidth>(totals, steps);
  }

  // Only a branch lies between one step's last addition and the next step's first wgmma. All else
  // is done while the tensor cores work, and a step that has not come yet leaves the inner loop.
  template <BlockScales Scales, int Width>
  WF_DEVICE void add_steps(Totals& totals, int steps) {
    constexpr int kAtOnce = Width > kMostAtOnce ? Width / 2 : Width;
    using Adder = StepScales<Scales, kAtOnce>;
    const int own = isa::pinned(Adder::lane_offset());
    Sums sums = {};
    Step now = step_at_hand();
    WF_NO_UNROLL
    while (steps > 0) {
      wait_for_step();
      WF_NO_UNROLL
      for (bool ready = true; ready;) {
        const Step step = now;
        typename Left::Slice a[4];
        step.mma_a.read(a, 0, 0);
        WF_UNROLL
        for (int first = 0; first < Width; first += kAtOnce) {
          const bool last = first + kAtOnce == Width;
          isa::SharedOperand<false> b[4];
          step.mma_b.read(b, 0, 0, first);
          isa::wgmma_afresh<T, kAtOnce>(sums, a, b);
          // Or the wait for the scales would come between two wgmma.
          if (Scales != BlockScales::kNone) isa::warp_barrier();
          Adder adder(step.scales, own, first);
          if (last) {
            ready = isa::all_agree(move_on() & (--steps > 0));
            now = step_at_hand();
          }
          isa::wgmma_wait(sums);
          if (last && !Adder::kReadsLate) held_.release(true);
          WF_UNROLL
          for (int i = 0; i < kAtOnce / 2; ++i)
            adder.add(totals.values[first / 2 + i], static_cast<float>(sums.values[i]), i);
        }
        if (Adder::kReadsLate) release_after_reads();
      }
    }
  }

  [[nodiscard]] WF_DEVICE Step step_at_hand() const {
    return {source_.slices().in_slot(mma_a_.slot()), slices_.in_slot(mma_b_.slot()),
            mma_a_.slot() + shape_.scales_in_slot()};
  }

  WF_DEVICE void wait_for_step() const {
    mma_a_.wait_until_full();
    mma_b_.wait_until_full();
  }

  // Gives whether the next step has come. Asked while the tensor cores work, that costs no time.
  WF_DEVICE bool move_on() {
    held_.mma_a = mma_a_.empty();
    held_.mma_b = mma_b_.empty();
    mma_a_.advance();
    mma_b_.advance();
    const bool has_left = mma_a_.is_full();
    return mma_b_.is_full() && has_left;
  }

  WF_DEVICE void release_after_reads() const {
    isa::warp_barrier();
    held_.release(true);
  }

  // For a warpgroup with no rows.
  WF_DEVICE void skip(int steps) {
    WF_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      wait_for_step();
      move_on();
      release_after_reads();
    }
  }

  const HopperShape& shape_;
  const Left& source_;
  const SliceMap<false>& slices_;
  Ring& mma_a_;
  Ring& mma_b_;
  Held& held_;
};

}  // namespace wavefit
