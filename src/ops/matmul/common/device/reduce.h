// The split-K reduction: adds each split tile's partials in a fixed order, and runs the epilogue.
#pragma once

#include "ops/matmul/common/device/dense_scheduler.h"
#include "ops/matmul/common/device/epilogue.h"

namespace wavefit {

// The grid has a thread for each Float4 of a tile along x, and the split tiles along y.
struct SplitKReduce {
  using Params = GemmParams;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    const GemmSchedule& schedule = p.schedule;
    GemmTile tile = dense_tile(p, schedule.whole_tiles + isa::workgroup_y());
    const int first = (isa::workgroup_x() * kMaxThreads + isa::thread_x()) * kFloat4Size;
    const float* partial = p.partials + int64_t{tile.partial} * schedule.tile_elements() + first;
    const int64_t partial_stride = int64_t{schedule.split_tiles} * schedule.tile_elements();
    tile.partial = GemmTile::kWhole;
    const OutputTile output = output_of(p, p.matmul, tile);
    const unsigned pitch = output.row_major ? schedule.tile_n : schedule.tile_m;
    const epilogue::VectorCoords coords = {static_cast<int>(first / pitch),
                                           static_cast<int>(first % pitch), 0};
    isa::pdl_wait();
    if (coords.outer >= output.outer || coords.inner >= output.inner) return;

    constexpr int kBatch = 8;
    Float4 acc[1] = {};
    WF_NO_UNROLL
    for (int split = 0; split < schedule.splits; split += kBatch) {
      Float4 partials[kBatch] = {};
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i, partial += partial_stride) {
        if (split + i < schedule.splits) partials[i] = isa::load<Float4>(partial);
      }
      WF_UNROLL
      for (const Float4& value : partials) {
        WF_UNROLL
        for (int i = 0; i < kFloat4Size; ++i) {
          acc[0][i] =
              p.integer_partials
                  ? bit_cast<float>(bit_cast<uint32_t>(acc[0][i]) + bit_cast<uint32_t>(value[i]))
                  : acc[0][i] + value[i];
        }
      }
    }
    if (p.integer_partials) scale(p, tile, output, coords, acc[0]);
    finish_vectors<true>(acc, output, coords);
  }

 private:
  WF_DEVICE static void scale(const Params& p, const GemmTile& tile, const OutputTile& output,
                              const epilogue::VectorCoords& coords, Float4& acc) {
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; ++i) {
      const int element = min(coords.inner + i, output.inner - 1);
      const int row = tile.row + (output.row_major ? coords.outer : element);
      const int column = tile.column + (output.row_major ? element : coords.outer);
      acc[i] = Epilogue::scale(static_cast<float>(bit_cast<int32_t>(acc[i])),
                               isa::load<float>(p.a_encoding.scale(tile.batch, row, 0)),
                               isa::load<float>(p.b_encoding.scale(tile.batch, column, 0)));
    }
  }
};

}  // namespace wavefit
