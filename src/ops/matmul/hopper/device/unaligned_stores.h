// Stages a warp's rounded sums as UnalignedLines reads them, and stores them all. Pairs come in
// twos for each 8 columns: one of the warp's first 8 rows, and one of its last.
#pragma once

#include "isa/hopper.h"
#include "ops/matmul/hopper/device/unaligned_lines.h"

namespace wavefit {

template <int Pairs>
WF_DEVICE void store_unaligned_rows(const uint32_t (&pairs)[Pairs], const OutputTile& output,
                                    int first_row, int staging) {
  using Lines = UnalignedLines<true>;
  const int lane = isa::fresh_lane();
  const int length = output.inner;
  WF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Lines lines(output, first_row + half * Lines::kLines, staging);
    WF_UNROLL
    for (int column = 0; column <= 4 * Pairs; column += Lines::kWindow) {
      isa::warp_barrier();
      WF_UNROLL
      for (int first = column; first < min(column + Lines::kWindow, 4 * Pairs); first += 32) {
        if (column >= length) break;
        const uint32_t* own = pairs + first / 4 + half;
        isa::store_matrices<false>(staging + Lines::place(lane % 8, first + lane / 8 * 8),
                                   {{own[0], own[2], own[4], own[6]}});
      }
      isa::warp_barrier();
      lines.store_window(column);
      if (column == 0) lines.store_end(false);
      if (column >= length) break;
    }
    lines.store_end(true);
  }
}

// Each warp takes 8 of every 64 columns, with the rows of all the consumers.
template <int Pairs>
WF_DEVICE void store_unaligned_columns(const uint32_t (&pairs)[Pairs], const OutputTile& output,
                                       unsigned first_row, int staging) {
  using Lines = UnalignedLines<false>;
  constexpr int kTeam = 2;  // the left operand's source has the barriers before it
  constexpr int kThreads = HopperTile::kConsumerWarps * kWarpSize;
  const int lane = isa::fresh_lane();
  const int warp = static_cast<int>(first_row / 16);
  const int own = staging - warp * HopperShape::kStagingBytes +
                  Lines::place(lane / 16 * 8 + lane % 8, 16 * warp + lane / 8 % 2 * 8);
  Lines lines(output, warp * Lines::kLines, staging);
  const int columns = output.outer;
  WF_NO_UNROLL
  for (int column = 0; column < columns; column += Lines::kWindow, lines.advance()) {
    isa::team_barrier(kTeam, kThreads);
    WF_UNROLL
    for (int first = 0; first < Pairs; first += Lines::kWindow / 4) {
      if (4 * first != column) continue;
      WF_UNROLL
      for (int i = 0; i < Lines::kWindow / 4; i += 4) {
        const uint32_t* four = pairs + first + i;
        isa::store_matrices<true>(own + Lines::place(4 * i, 0),
                                  {{four[0], four[1], four[2], four[3]}});
      }
    }
    isa::team_barrier(kTeam, kThreads);
    lines.store_window(0);
    lines.store_window(Lines::kWindow);
    lines.store_end(false);
    lines.store_end(true);
  }
}

// `staging` is this warp's. It may use it for anything else afterwards.
template <int Pairs>
WF_DEVICE void store_unaligned(const uint32_t (&pairs)[Pairs], const OutputTile& output,
                               int first_row, int staging) {
  if (output.row_major) {
    store_unaligned_rows(pairs, output, first_row, staging);
  } else {
    store_unaligned_columns(pairs, output, first_row, staging);
  }
}

}  // namespace wavefit
