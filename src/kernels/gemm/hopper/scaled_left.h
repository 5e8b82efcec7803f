// An 8-bit left operand: boxes, and at the end of each slot the products of that step's block
// scales, which a warp of their own brings.
#pragma once

#include "core/scaled_product.h"
#include "kernels/gemm/hopper/boxed_left.h"

namespace wavefit {

template <ElementType Left, ElementType Right, bool Promotes>
struct EightBit : isa::BytePair<Left, Right> {
  static constexpr bool kPromotes = Promotes;
};

// Where one lane loads its scales of both operands, a step at a time. The feeder shares a scheduler
// with two consumers, so each of its instructions holds them up.
struct ScaleCursor {
  const float* left;
  const float* right;

  WF_DEVICE void advance(const HopperParams& p) {
    left += p.left_encoding.scales.column_stride;
    right += p.right_encoding.scales.column_stride;
  }
};

// One lane's part of a step's scales. The slot gets a float for each column.
template <int MostWidth>
struct ColumnScales {
  static constexpr int kSteps = MostWidth == HopperTile::kWide ? 1 : 4;
  static constexpr int kPerLane = MostWidth / kWarpSize;

  float of_rows;
  float of_columns[kPerLane];

  WF_DEVICE static int first_row(int /*lane*/) { return 0; }
  WF_DEVICE static int first_column(int lane) { return lane; }

  // `rows` and `columns` count from the lane's first.
  WF_DEVICE void load(const HopperParams& p, ScaleCursor at, int rows, int columns) {
    if (rows > 0) of_rows = isa::load<float>(at.left);
    WF_UNROLL
    for (int i = 0; i < kPerLane; ++i, at.right += kWarpSize * p.right_encoding.scales.row_stride) {
      if (i * kWarpSize < columns) of_columns[i] = isa::load<float>(at.right);
    }
  }

  WF_DEVICE void store(int address, int lane) const {
    WF_UNROLL
    for (int i = 0; i < kPerLane; ++i)
      isa::store_shared(address + 4 * (lane + i * kWarpSize), of_columns[i] * of_rows);
  }
};

// The slot gets four floats for the two rows that a consumer's lane holds: those of the tile's
// first half, and those of its second.
struct RowScales {
  static constexpr int kSteps = 2;

  float of_halves[2];
  float of_rows[4];

  WF_DEVICE static int first_row(int lane) { return lane / 8 * 16 + lane % 8; }
  WF_DEVICE static int first_column(int /*lane*/) { return 0; }

  WF_DEVICE void load(const HopperParams& p, ScaleCursor at, int rows, int columns) {
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (i * kScaleBlock < columns)
        of_halves[i] = isa::load<float>(at.right + i * p.right_encoding.scales.row_stride);
    }
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int further = i / 2 * 64 + i % 2 * 8;
      if (further < rows)
        of_rows[i] = isa::load<float>(at.left + further * p.left_encoding.scales.row_stride);
    }
  }

  WF_DEVICE void store(int address, int lane) const {
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      Vector<float, 4> four;
      WF_UNROLL
      for (int j = 0; j < 4; ++j) four[j] = of_rows[2 * i + j % 2] * of_halves[j / 2];
      isa::store_shared(address + 16 * (lane + i * kWarpSize), four);
    }
  }
};

template <class T, bool ByLines, bool Narrow>
class ScaledLeft : public BoxedLeft<T, ByLines, Narrow> {
 public:
  static constexpr int kFeederWarps = T::kPromotes ? 2 : 1;
  using BoxedLeft<T, ByLines, Narrow>::BoxedLeft;

  WF_DEVICE static int arrivals(const HopperParams& p) {
    return p.shape.block_scales == BlockScales::kNone ? 1 : 2;
  }

  WF_DEVICE static void feed(const HopperParams& p, int base, const GemmTile& foreseen,
                             int thread) {
    if (!T::kPromotes || isa::uniform(thread / kWarpSize) == 0)
      return BoxedLeft<T, ByLines, Narrow>::feed(p, base, foreseen, thread);
    Ring ring = left_ring(p.shape, base);
    for_each_job(base, foreseen, [&](const GemmTile& tile) {
      if (p.shape.block_scales == BlockScales::kNone) return;
      if (!Narrow && p.shape.block_scales == BlockScales::kByRow) {
        feed_scales<RowScales>(p, tile, ring);
      } else {
        feed_scales<ColumnScales<Narrow ? HopperTile::kNarrow : HopperTile::kWide>>(p, tile, ring);
      }
    });
  }

 private:
  // A load takes longer than a step, so some steps' scales are loaded while those before are
  // stored.
  template <class Scales>
  WF_DEVICE static void feed_scales(const HopperParams& p, const GemmTile& tile, Ring& ring) {
    const int lane = isa::pinned(isa::fresh_lane());
    const int row = Scales::first_row(lane);
    const int column = Scales::first_column(lane);
    const int block = tile.depth_begin >> kScaleBlockShift;
    ScaleCursor cursor = {p.left_encoding.scale(tile.batch, tile.row + row, block),
                          p.right_encoding.scale(tile.batch, tile.column + column, block)};
    const int steps = steps_of(p.shape, tile);
    const auto load = [&](Scales(&batch)[Scales::kSteps], int first) {
      WF_UNROLL
      for (int i = 0; i < Scales::kSteps; ++i, cursor.advance(p)) {
        if (first + i >= steps) break;
        batch[i].load(p, cursor, tile.rows - row, tile.columns - column);
      }
    };
    const auto store = [&](const Scales(&batch)[Scales::kSteps], int first) {
      WF_UNROLL
      for (int i = 0; i < Scales::kSteps; ++i, ring.advance()) {
        if (first + i >= steps) break;
        ring.wait_until_empty();
        batch[i].store(ring.slot() + p.shape.scales_in_slot(), lane);
        isa::warp_barrier();
        if (lane == 0) isa::arrive(ring.full());
      }
    };
    Scales even[Scales::kSteps] = {};
    Scales odd[Scales::kSteps] = {};
    load(even, 0);
    WF_NO_UNROLL
    for (int first = 0; first < steps; first += 2 * Scales::kSteps) {
      load(odd, first + Scales::kSteps);
      store(even, first);
      load(even, first + 2 * Scales::kSteps);
      store(odd, first + Scales::kSteps);
    }
  }
};

}  // namespace wavefit
