// Finds a workgroup's tile of a tensor-core 4-bit GEMM.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/gemm4/params.h"

namespace wavefit {

// Positions along K count from the aligned boundary before a row.
struct Gemm4Tile {
  static constexpr int kNoExpert = -1;  // so the result is zero

  AlignmentClass row_class;
  int first_row;  // within the class
  int rows;       // may be 0 in the last tile of a class
  int64_t first_token;
  int tokens;
  int split;
  int k_begin;
  int k_end;
  int expert = 0;
  int weight = 0;  // among those of a merged launch

  // Rows past the last repeat it, and their results are dropped.
  [[nodiscard]] WF_DEVICE uint32_t first_chunk(int row) const {
    return row_class.first_chunk(first_row + min(row, rows - 1));
  }

  // Positions past the end repeat the last chunk, and are multiplied by zeros.
  [[nodiscard]] WF_DEVICE uint32_t chunk_in_row(int position) const {
    return min(position, k_end - 1) >> kChunkShift;
  }
};

// A thread's position in its workgroup's WarpGrid.
struct WarpCoords {
  unsigned lane;
  int row_warp;
  int slice;

  [[nodiscard]] WF_DEVICE int warp(WarpGrid warps) const {
    return slice * warps.row_warps + row_warp;
  }
};

// A lane's four accumulators are two tokens of row r, then the same two of row r + 8.
WF_DEVICE void add_scaled(Vector<float, 4>& acc, const Vector<float, 4>& unscaled, float upper,
                          float lower) {
  WF_UNROLL
  for (int i = 0; i < 4; ++i) acc[i] = isa::fma(unscaled[i], i < 2 ? upper : lower, acc[i]);
}

template <class Params>
WF_DEVICE Gemm4Tile find_tile(const Params& p, int tile_tokens, int alignment, int classes) {
  const TileSchedule& schedule = p.schedule;
  auto index = static_cast<unsigned>(isa::workgroup_x());
  const auto take = [&index](unsigned count) {
    if (count == 1) return 0;
    const unsigned digit = index % count;
    index /= count;
    return static_cast<int>(digit);
  };
  const int64_t first_token = int64_t{take(schedule.token_tiles)} * tile_tokens;
  const int split = take(schedule.splits);
  int weight = 0;
  int n = p.n;
  if constexpr (MergedParams<Params>) {
    weight = p.weight_of(static_cast<int>(index));
    n = p.weights[weight].n;
    index -= p.weights[weight].first_tile;
  }
  const AlignmentClass row_class(n, p.k, alignment, classes, take(classes));
  const int first_row = static_cast<int>(index) * schedule.tile_rows;
  const int k_begin = split * schedule.k_per_split;
  return {.row_class = row_class,
          .first_row = first_row,
          .rows = min(row_class.rows() - first_row, schedule.tile_rows),
          .first_token = first_token,
          .tokens = static_cast<int>(min(p.m - first_token, tile_tokens)),
          .split = split,
          .k_begin = k_begin,
          .k_end = k_begin + min(schedule.k_per_split, row_class.offset() + p.k - k_begin),
          .weight = weight};
}

// The weight that a warp reads, and the warp's place among those that read it. With SwiGLU, the
// even slices divide the K of gate among them, and the odd ones that of up.
struct WeightSlice {
  const Weight4bit& weight;
  int index;  // among the weights of a merged launch
  int slice;
  int slices;
  int scale_table;  // its address
};

template <class Params>
WF_DEVICE WeightSlice slice_of(const Params& p, const Gemm4Tile& tile, const WarpCoords& coords,
                               int tables) {
  const int table = tables + PairTables::kScaleTable;
  if constexpr (MergedParams<Params>) {
    const int shift = p.gated ? 1 : 0;
    const int is_up = coords.slice & shift;
    const int index = tile.weight + is_up;
    return {p.weights[index].weight, index, coords.slice >> shift, p.schedule.warps.slices >> shift,
            is_up != 0 ? isa::shared_base() + p.up_table : table};
  } else {
    return {p.weight, 0, coords.slice, p.schedule.warps.slices, table};
  }
}

// Prefetches all the scales of a tile into L2. The main loop reads them only one K block ahead,
// which would not hide the latency of memory.
template <bool Unaligned = false>
WF_DEVICE void prefetch_scales(const Weight4bit& weight, const Gemm4Tile& tile, int thread,
                               int threads) {
  if constexpr (Unaligned) {
    WF_NO_UNROLL
    for (int row = thread; row < tile.rows; row += threads) {
      GroupScales::prefetch(weight, tile.first_chunk(row) + tile.chunk_in_row(tile.k_begin),
                            tile.first_chunk(row) + tile.chunk_in_row(tile.k_end), 0, 1);
    }
  } else {
    GroupScales::prefetch(weight, tile.row_class.first_chunk(tile.first_row),
                          tile.row_class.first_chunk(tile.first_row + tile.rows) - 1, thread,
                          threads);
  }
  GroupScales::prefetch_table(weight, thread);
}

}  // namespace wavefit
