// The steps of a tile whose sums are promoted. The tensor cores keep few bits of an FP8 sum, so
// each step is summed afresh and added to fp32 totals, which is also where block scales come in.
//
// While one warpgroup adds, the other multiplies. They keep the tensor cores busy only if adding
// takes no longer than multiplying, so each width has a loop of its own with nothing else in it.
#pragma once

#include "kernels/gemm/hopper/boxes.h"

namespace wavefit {

template <class T, int MostWidth, class Left>
class Promotion {
 public:
  using Totals = isa::WideSums<MostWidth>;

  WF_DEVICE Promotion(const HopperShape& shape, const Left& source, const SliceMap<false>& slices,
                      Ring& left, Ring& right, Held& held)
      : shape_(shape), source_(source), slices_(slices), left_(left), right_(right), held_(held) {}

  // A width with no loop takes the next one up, whose further sums are never stored.
  WF_DEVICE void add(Totals& totals, int sixteens, int steps) {
    using enum BlockScales;
    if (sixteens == 0) return skip(steps);
    if (shape_.block_scales == kNone) {
      if constexpr (kWide) {
        add_as<kNone, 64, 96, 112, 128, 160, 192, 224, 256>(totals, sixteens, steps);
      } else {
        add_as<kNone, 16, 32, 48, 64>(totals, sixteens, steps);
      }
    } else if constexpr (!kWide) {
      add_as<kByColumn, 16, 32, 64>(totals, sixteens, steps);
    } else if (shape_.block_scales == kByColumn) {
      add_as<kByColumn, 64, 128, 192, 256>(totals, sixteens, steps);
    } else {
      add_as<kByRow, 128, 256>(totals, sixteens, steps);
    }
  }

 private:
  static constexpr bool kWide = MostWidth == HopperTile::kWide;

  // A wide tile has registers for the step's sums of half its columns.
  static constexpr int kMostAtOnce = lesser(MostWidth, 128);
  using Pair = Vector<float, 2>;
  using Sums = isa::WideSums<kMostAtOnce, typename T::Sum>;

  template <BlockScales Scales, int Width, int... Wider>
  WF_DEVICE void add_as(Totals& totals, int sixteens, int steps) {
    if constexpr (sizeof...(Wider) > 0) {
      if (16 * sixteens > Width) return add_as<Scales, Wider...>(totals, sixteens, steps);
    }
    add_steps<Scales, Width>(totals, steps);
  }

  template <BlockScales Scales, int Width>
  WF_DEVICE void add_steps(Totals& totals, int steps) {
    constexpr int kAtOnce = Width > kMostAtOnce ? Width / 2 : Width;
    const int own_scales = scales_of_lane<Scales>();
    Sums sums = {};
    bool ready = false;
    WF_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      if (!ready) wait_for_step();
      const int scales = left_.slot() + own_scales;
      typename Left::Slice a[4];
      source_.read(a, left_.slot(), 0, 0);
      WF_UNROLL
      for (int first = 0; first < Width; first += kAtOnce) {
        const bool last = first + kAtOnce == Width;
        isa::SharedSlice<false> b[4];
        slices_.read(b, right_.slot(), 0, first);
        isa::wgmma_afresh<T, kAtOnce>(sums, a, b);
        Pair of_rows = {};
        if (Scales == BlockScales::kByRow)
          of_rows = isa::load_shared<Pair>(scales + first / kScaleBlock * 8);
        if (last) ready = move_on();
        isa::wgmma_wait(sums);
        if (last && Scales != BlockScales::kByColumn) held_.release(true);
        promote<Scales, kAtOnce>(totals.values + first / 2, sums, of_rows, scales + 4 * first);
      }
      if (Scales == BlockScales::kByColumn) release_after_reads();
    }
  }

  template <BlockScales Scales, int Width>
  WF_DEVICE static void promote(float* totals, const Sums& sums, Pair pair, int column_scales) {
    WF_UNROLL
    for (int i = 0; i < Width / 2; ++i) {
      const auto sum = static_cast<float>(sums.values[i]);
      if constexpr (Scales == BlockScales::kNone) {
        isa::add_in_place(totals[i], sum);
      } else if constexpr (Scales == BlockScales::kByRow) {
        isa::add_in_place(totals[i], sum, pair[i / 2 % 2]);
      } else {
        if (i % 4 == 0) pair = isa::load_shared<Pair>(column_scales + 8 * i);
        isa::add_in_place(totals[i], sum, pair[i % 2]);
      }
    }
  }

  template <BlockScales Scales>
  [[nodiscard]] WF_DEVICE int scales_of_lane() const {
    const unsigned thread = isa::thread_x();
    return isa::pinned(shape_.scales_in_slot() + static_cast<int>(Scales == BlockScales::kByRow
                                                                      ? thread / 4 * 16
                                                                      : thread % 4 * 8));
  }

  WF_DEVICE void wait_for_step() const {
    left_.wait_until_full();
    right_.wait_until_full();
  }

  // Gives whether the next step has come. Asked while the tensor cores work, that costs no time.
  WF_DEVICE bool move_on() {
    held_.left = left_.empty();
    held_.right = right_.empty();
    left_.advance();
    right_.advance();
    const bool has_left = left_.is_full();
    return right_.is_full() && has_left;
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
  Ring& left_;
  Ring& right_;
  Held& held_;
};

}  // namespace wavefit
