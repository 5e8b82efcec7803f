// How a consumer's lane adds the sums of `Width` columns of one step to its totals. Each kind loads
// what it can while the tensor cores are still making those sums.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

// `scales` is their place in the slot, `own` this lane's offset there, and `first` the column.
template <BlockScales Scales, int Width>
class StepScales {
 public:
  static constexpr bool kReadsLate = false;

  WF_DEVICE static int lane_offset() { return RowScaleSlot::row_of_thread(isa::thread_x()); }

  WF_DEVICE StepScales(int scales, int own, int first) {
    const auto of_rows = isa::load_shared<Vector<float, 2>>(scales + own);
    Vector<float, 4> four = {};
    WF_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const int offset = RowScaleSlot::column(first + run * kRunColumns);
      if (run == 0 || offset % 16 == 0) four = isa::load_shared_whole(scales + offset / 16 * 16);
      WF_UNROLL
      for (int i = 0; i < 2; ++i) {
        products_[run][i] = of_rows[i] * four[offset % 16 / 4];
        isa::touch(products_[run][i]);
      }
    }
  }

  WF_DEVICE void add(float& total, float sum, int index) const {
    isa::add_in_place(total, sum, products_[2 * index / kRunColumns][index / 2 % 2]);
  }

 private:
  static constexpr int kRunColumns =
      Scales == BlockScales::kStraddling ? HopperTile::kWidthStep : Width;
  static constexpr int kRuns = Width / kRunColumns;

  float products_[kRuns][2];
};

template <int Width>
class StepScales<BlockScales::kByColumn, Width> {
 public:
  static constexpr bool kReadsLate = Width > 32;  // for want of registers

  WF_DEVICE static int lane_offset() { return static_cast<int>(isa::thread_x() % 4U * 8); }

  WF_DEVICE StepScales(int scales, int own, int first) : address_(scales + own + 4 * first) {
    WF_UNROLL
    for (int i = 0; i < kEarly; ++i) early_[i] = pair_at(i);
  }

  WF_DEVICE void add(float& total, float sum, int index) {
    if (index % 4 == 0) pair_ = index / 4 < kEarly ? early_[index / 4] : pair_at(index / 4);
    isa::add_in_place(total, sum, pair_[index % 2]);
  }

 private:
  using Pair = Vector<float, 2>;
  static constexpr int kEarly = kReadsLate ? 2 : Width / 8;

  [[nodiscard]] WF_DEVICE Pair pair_at(int octet) const {
    return isa::load_shared<Pair>(address_ + 32 * octet);
  }

  int address_;
  Pair early_[kEarly];
  Pair pair_ = {};
};

template <int Width>
class StepScales<BlockScales::kNone, Width> {
 public:
  static constexpr bool kReadsLate = false;

  WF_DEVICE static int lane_offset() { return 0; }
  WF_DEVICE StepScales(int /*scales*/, int /*own*/, int /*first*/) {}
  WF_DEVICE void add(float& total, float sum, int /*index*/) const {
    isa::add_in_place(total, sum);
  }
};

}  // namespace wavefit
