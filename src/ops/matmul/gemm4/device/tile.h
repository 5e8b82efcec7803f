// Finds a workgroup's share of a tensor-core 4-bit GEMM.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/gemm4/params.h"
#include "ops/matmul/gemm4/row_phases.h"

namespace wavefit {

// Positions along K count from the start of the phase's lead.
struct Gemm4Tile {
  static constexpr int kNoExpert = -1;  // so the result is zero

  RowPhase phase;
  int first_row;  // within the phase
  int rows;       // none, at times, in the last group of a phase
  int64_t first_token;
  int tokens;
  int split;
  int k_begin;
  int k_end;
  int expert = 0;

  // Rows past the last repeat it, and their sums are dropped.
  [[nodiscard]] WF_DEVICE uint32_t first_chunk(int row) const {
    return phase.first_chunk(first_row + min(row, rows - 1));
  }

  // Positions past the end repeat the last chunk, and meet zero activations.
  [[nodiscard]] WF_DEVICE uint32_t chunk_in_row(int position) const {
    return min(position, k_end - 1) >> kChunkShift;
  }
};

// Where a thread stands in its workgroup's WarpGrid.
struct WarpPlace {
  unsigned lane;
  int row_warp;
  int slice;

  [[nodiscard]] WF_DEVICE int warp(WarpGrid warps) const {
    return slice * warps.row_warps + row_warp;
  }
};

// A lane's four sums are two tokens of one row, then the same two of the row eight below.
WF_DEVICE void add_scaled(Vector<float, 4>& sums, const Vector<float, 4>& unscaled, float upper,
                          float lower) {
  WF_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] = isa::fma(unscaled[i], i < 2 ? upper : lower, sums[i]);
}

WF_DEVICE Gemm4Tile find_tile(const Gemm4TileParams& p, int tile_tokens, int span, int phases) {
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
  const RowPhase phase(p.n, p.k, span, phases, take(phases));
  const int first_row = static_cast<int>(index) * schedule.group_rows;
  const int k_begin = split * schedule.k_per_split;
  return {.phase = phase,
          .first_row = first_row,
          .rows = min(phase.rows() - first_row, schedule.group_rows),
          .first_token = first_token,
          .tokens = static_cast<int>(min(p.m - first_token, tile_tokens)),
          .split = split,
          .k_begin = k_begin,
          .k_end = k_begin + min(schedule.k_per_split, phase.lead() + p.k - k_begin)};
}

// Asks L2 for all the scales of a tile. The main loop reads them only one step ahead, which would
// not hide a trip to memory.
template <bool Phased = false>
WF_DEVICE void prefetch_scales(const Weight4bit& weight, const Gemm4Tile& tile, int thread,
                               int threads) {
  if constexpr (Phased) {
    WF_NO_UNROLL
    for (int row = thread; row < tile.rows; row += threads) {
      GroupScales::prefetch(weight, tile.first_chunk(row) + tile.chunk_in_row(tile.k_begin),
                            tile.first_chunk(row) + tile.chunk_in_row(tile.k_end), 0, 1);
    }
  } else {
    GroupScales::prefetch(weight, tile.phase.first_chunk(tile.first_row),
                          tile.phase.first_chunk(tile.first_row + tile.rows) - 1, thread, threads);
  }
  GroupScales::prefetch_table(weight, thread);
}

}  // namespace wavefit
