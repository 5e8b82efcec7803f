// What the main loop does differently for 8-bit operands: it scales their sums.
#pragma once

#include "core/scaled_product.h"
#include "kernels/gemm/hopper/boxed_left.h"

namespace wavefit {

// The tensor cores keep few bits of an FP8 sum. So a loop that `Promotes` sums each step afresh,
// and adds that to fp32 totals, which is also where block scales come in.
template <ElementType Left, ElementType Right, bool Promotes>
struct EightBit : isa::BytePair<Left, Right> {
  static constexpr bool kPromotes = Promotes;
};

// Boxes, and with block scales a float for each column at the end of each slot: that column's scale
// times the one that the workgroup's rows share.
template <class T, bool ByLines>
class ScaledLeft : public BoxedLeft<T, ByLines> {
 public:
  static constexpr int kFeederWarps = T::kPromotes ? 2 : 1;
  using BoxedLeft<T, ByLines>::BoxedLeft;

  WF_DEVICE static int arrivals(const HopperParams& p) { return p.shape.has_block_scales ? 2 : 1; }

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& foreseen,
                             int thread) {
    if (!T::kPromotes || isa::uniform(thread / kWarpSize) == 0)
      return BoxedLeft<T, ByLines>::feed(p, base, foreseen, thread);
    Ring ring = left_ring(p.shape, base);
    for_each_job(base, {}, [&](const GemmTile& tile) {
      if (!p.shape.has_block_scales) return;
      if (p.shape.narrow) {
        feed_scales<HopperTile::kNarrow, 8>(p, tile, ring);
      } else {
        feed_scales<HopperTile::kWide, 2>(p, tile, ring);
      }
    });
  }

 private:
  // Loads for several steps at once, since a load takes longer than a step.
  template <int MostWidth, int Steps>
  WF_DEVICE static void feed_scales(const HopperParams& p, const GemmTile& tile, Ring& ring) {
    constexpr int kPerLane = MostWidth / kWarpSize;
    const int lane = isa::fresh_lane();
    const int end = static_cast<int>(ceil_div<unsigned>(tile.depth_end, kScaleBlock));
    WF_NO_UNROLL
    for (int first = tile.depth_begin / kScaleBlock; first < end; first += Steps) {
      float shared[Steps];
      float own[Steps][kPerLane];
      WF_UNROLL
      for (int step = 0; step < Steps; ++step) {
        const bool exists = first + step < end && tile.rows > 0;
        shared[step] =
            isa::load_if<float>(exists, p.left_encoding.scale(tile.batch, tile.row, first + step));
        const float* source =
            p.right_encoding.scale(tile.batch, tile.column + isa::fresh_lane(), first + step);
        WF_UNROLL
        for (int i = 0; i < kPerLane; ++i, source += kWarpSize * p.right_encoding.scales.row_stride)
          own[step][i] = isa::load_if<float>(exists && lane + i * kWarpSize < tile.columns, source);
      }
      WF_UNROLL
      for (int step = 0; step < Steps; ++step) {
        if (first + step >= end) break;
        ring.wait_until_empty();
        WF_UNROLL
        for (int i = 0; i < kPerLane; ++i)
          isa::store_shared(ring.slot() + p.shape.block_scales() + 4 * (lane + i * kWarpSize),
                            own[step][i] * shared[step]);
        release(ring.full());
        ring.advance();
      }
    }
  }
};

// One step of a loop that promotes. A wide tile has registers for the step's sums of half its
// columns.
template <class T, int MostWidth>
class Promotion {
 public:
  // `scales` is where the step's block scales are, or 0.
  WF_DEVICE void add_step(isa::WideSums<MostWidth>& totals, int sixteens,
                          const isa::SharedSlice<false> (&a)[4], int right, int scales) {
    WF_UNROLL
    for (int first = 0; first < MostWidth; first += kWidth) {
      const int own_sixteens = lesser(sixteens - first / 16, kWidth / 16);
      if (own_sixteens <= 0) break;
      isa::SharedSlice<false> b[4];
      describe_slices(b, right + first * kBoxRowBytes, 0);
      // Never true. Given a plain false, ptxas takes each width for new registers and serialises.
      isa::wgmma_group<T>(sums_, own_sixteens, a, b, sixteens > MostWidth);
      isa::wgmma_wait(sums_);
      if (scales != 0) {
        add_scaled(totals.values + first / 2, own_sixteens, scales + 4 * first);
      } else {
        add(totals.values + first / 2, own_sixteens);
      }
    }
  }

 private:
  static constexpr int kWidth = lesser(MostWidth, 128);
  using Sums = isa::WideSums<kWidth, typename T::Sum>;

  // Half of the sums are often enough.
  WF_DEVICE static bool is_unused(int sum, int sixteens) {
    return sum == Sums::kCount / 2 && 8 * sixteens <= sum;
  }

  WF_DEVICE void add(float* totals, int sixteens) const {
    WF_UNROLL
    for (int i = 0; i < Sums::kCount; ++i) {
      if (is_unused(i, sixteens)) break;
      isa::add_in_place(totals[i], static_cast<float>(sums_.values[i]));
    }
  }

  WF_DEVICE void add_scaled(float* totals, int sixteens, int scales) const {
    const int own = scales + isa::thread_x() % 4 * 8;
    WF_UNROLL
    for (int i = 0; i < Sums::kCount; i += 4) {
      if (is_unused(i, sixteens)) break;
      const auto pair = isa::load_shared<Vector<float, 2>>(own + 8 * i);
      WF_UNROLL
      for (int j = 0; j < 4; ++j)
        totals[i + j] =
            isa::fma(static_cast<float>(sums_.values[i + j]), pair[j % 2], totals[i + j]);
    }
  }

  Sums sums_ = {};
};

// Applies the scales of a warp's rows and columns to finished sums.
template <int MostWidth>
class LineScales {
 public:
  // Comes before the wait for the last sums, which hides the loads. The columns' go to `scratch`.
  WF_DEVICE LineScales(const HopperParams& p, const GemmTile& tile, bool applies, int first_row,
                       int scratch)
      : applies_(applies), scratch_(scratch) {
    if (!applies) return;
    const int lane = isa::fresh_lane();
    WF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane / 4;
      rows_[half] = isa::load_if<float>(row < tile.rows,
                                        p.left_encoding.scale(tile.batch, tile.row + row, 0));
    }
    const float* source = p.right_encoding.scale(tile.batch, tile.column + lane, 0);
    float columns[MostWidth / kWarpSize];
    WF_UNROLL
    for (int i = 0; i < MostWidth / kWarpSize;
         ++i, source += kWarpSize * p.right_encoding.scales.row_stride)
      columns[i] = isa::load_if<float>(lane + i * kWarpSize < tile.columns, source);
    WF_UNROLL
    for (int i = 0; i < MostWidth / kWarpSize; ++i)
      isa::store_shared(scratch + 4 * (lane + i * kWarpSize), columns[i]);
    isa::warp_barrier();
  }

  // Sums that it does not apply to keep their bits.
  template <class Sum>
  WF_DEVICE isa::WideSums<MostWidth> operator()(const isa::WideSums<MostWidth, Sum>& sums) const {
    isa::WideSums<MostWidth> scaled;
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
            scaled_sum(static_cast<float>(sums.values[i + j]), rows_[j / 2], pair[j % 2]);
    }
    isa::warp_barrier();
    return scaled;
  }

 private:
  bool applies_;
  int scratch_;
  float rows_[2] = {};
};

}  // namespace wavefit
