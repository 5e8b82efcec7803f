// The warp that ends each slot of an 8-bit left operand with that step's block scales. It shares a
// scheduler with two consumers, so each of its instructions holds them up.
#pragma once

#include "ops/matmul/common/matmul.h"
#include "ops/matmul/hopper/device/jobs.h"

namespace wavefit {

// Scales that vary by row go straight to shared memory, and the consumers multiply them.
struct RowScaleFeeder {
  static constexpr int kArrivals = kWarpSize;

  WF_DEVICE static void feed(const HopperParams& p, const GemmTile& tile, Ring& ring) {
    const int lane = isa::pinned(isa::fresh_lane());
    const int block = tile.k_begin >> kScaleBlockShift;
    const int column = lane * HopperTile::kWidthStep;
    const float* of_row = p.a_encoding.scale(tile.batch, tile.row + lane, block);
    const float* of_column = p.b_encoding.scale(tile.batch, tile.column + column, block);
    const int own = p.shape.scales_in_slot() + RowScaleSlot::row(lane);
    WF_NO_UNROLL
    for (int step = steps_of(p.shape, tile); step > 0; --step, ring.advance()) {
      ring.wait_until_empty();
      WF_UNROLL
      for (int row = 0; row < HopperTile::kRows; row += kWarpSize) {
        isa::copy_word_if(lane + row < tile.rows, ring.slot() + own + RowScaleSlot::row(row),
                          of_row + row * p.a_encoding.scales.row_stride);
      }
      isa::copy_word_if(column < tile.columns,
                        ring.slot() + p.shape.scales_in_slot() + RowScaleSlot::column(column),
                        of_column);
      isa::arrive_after_copies(ring.full());
      of_row += p.a_encoding.scales.column_stride;
      of_column += p.b_encoding.scales.column_stride;
    }
  }
};

// Where they vary by column, the slot gets each column's product.
template <int MostWidth>
class ColumnScaleFeeder {
 public:
  static constexpr int kArrivals = 1;

  // A load takes longer than a step, so some steps' scales are loaded while those before are
  // stored.
  WF_DEVICE static void feed(const HopperParams& p, const GemmTile& tile, Ring& ring) {
    const int lane = isa::pinned(isa::fresh_lane());
    const int block = tile.k_begin >> kScaleBlockShift;
    const float* mma_a = p.a_encoding.scale(tile.batch, tile.row, block);
    const float* mma_b = p.b_encoding.scale(tile.batch, tile.column + lane, block);
    const int steps = steps_of(p.shape, tile);
    const auto load = [&](Step(&batch)[kSteps], int first) {
      WF_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        if (first + i >= steps) break;
        if (tile.rows > 0) batch[i].of_rows = isa::load<float>(mma_a);
        batch[i].load_columns(p, mma_b, tile.columns - lane);
        mma_a += p.a_encoding.scales.column_stride;
        mma_b += p.b_encoding.scales.column_stride;
      }
    };
    const auto store = [&](const Step(&batch)[kSteps], int first) {
      WF_UNROLL
      for (int i = 0; i < kSteps; ++i, ring.advance()) {
        if (first + i >= steps) break;
        ring.wait_until_empty();
        batch[i].store(ring.slot() + p.shape.scales_in_slot() + 4 * lane);
        isa::warp_barrier();
        if (lane == 0) isa::arrive(ring.full());
      }
    };
    Step even[kSteps] = {};
    Step odd[kSteps] = {};
    load(even, 0);
    WF_NO_UNROLL
    for (int first = 0; first < steps; first += 2 * kSteps) {
      load(odd, first + kSteps);
      store(even, first);
      load(even, first + 2 * kSteps);
      store(odd, first + kSteps);
    }
  }

 private:
  static constexpr int kSteps = MostWidth == HopperTile::kWide ? 1 : 4;
  static constexpr int kPerLane = MostWidth / kWarpSize;

  // One lane's part. Its columns lie a warp apart.
  struct Step {
    float of_rows;
    float of_columns[kPerLane];

    WF_DEVICE void load_columns(const HopperParams& p, const float* source, int columns) {
      WF_UNROLL
      for (int i = 0; i < kPerLane; ++i, source += kWarpSize * p.b_encoding.scales.row_stride) {
        if (i * kWarpSize < columns) of_columns[i] = isa::load<float>(source);
      }
    }

    WF_DEVICE void store(int address) const {
      WF_UNROLL
      for (int i = 0; i < kPerLane; ++i)
        isa::store_shared(address + 4 * i * kWarpSize, of_columns[i] * of_rows);
    }
  };
};

}  // namespace wavefit
