// Adds the parts of each split tile in a fixed order, and finishes it.
#pragma once

#include "ops/matmul/common/device/dense_scheduler.h"
#include "ops/matmul/common/device/epilogue.h"

namespace wavefit {

// The grid has a thread for each run of a tile along x, and the split tiles along y.
struct GemmJoin {
  using Params = GemmParams;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    isa::let_next_kernel_start();
    const GemmSchedule& schedule = p.schedule;
    GemmTile tile = dense_tile(p, schedule.whole_tiles + isa::workgroup_y());
    const int first = (isa::workgroup_x() * kMaxThreads + isa::thread_x()) * kRunLength;
    const float* part = p.partial_sums + int64_t{tile.part} * schedule.tile_elements() + first;
    const int64_t part_stride = int64_t{schedule.split_tiles} * schedule.tile_elements();
    tile.part = GemmTile::kWhole;
    const TileTarget target = target_of(p, p.product, tile);
    const unsigned pitch = target.row_major ? schedule.tile_columns : schedule.tile_rows;
    const epilogue::RunPlaces place = {static_cast<int>(first / pitch),
                                       static_cast<int>(first % pitch), 0};
    isa::wait_for_earlier_kernels();
    if (place.line >= target.lines || place.element >= target.length) return;

    constexpr int kBatch = 8;
    Run total[1] = {};
    WF_NO_UNROLL
    for (int split = 0; split < schedule.splits; split += kBatch) {
      Run parts[kBatch] = {};
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i, part += part_stride) {
        if (split + i < schedule.splits) parts[i] = isa::load<Run>(part);
      }
      WF_UNROLL
      for (const Run& sums : parts) {
        WF_UNROLL
        for (int i = 0; i < kRunLength; ++i) {
          total[0][i] =
              p.integer_parts
                  ? bit_cast<float>(bit_cast<uint32_t>(total[0][i]) + bit_cast<uint32_t>(sums[i]))
                  : total[0][i] + sums[i];
        }
      }
    }
    if (p.integer_parts) scale(p, tile, target, place, total[0]);
    finish_runs<true>(total, target, place);
  }

 private:
  WF_DEVICE static void scale(const Params& p, const GemmTile& tile, const TileTarget& target,
                              const epilogue::RunPlaces& place, Run& sums) {
    WF_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      const int element = lesser(place.element + i, target.length - 1);
      const int row = tile.row + (target.row_major ? place.line : element);
      const int column = tile.column + (target.row_major ? element : place.line);
      sums[i] = scaled_sum(static_cast<float>(bit_cast<int32_t>(sums[i])),
                           isa::load<float>(p.left_encoding.scale(tile.batch, row, 0)),
                           isa::load<float>(p.right_encoding.scale(tile.batch, column, 0)));
    }
  }
};

}  // namespace wavefit
