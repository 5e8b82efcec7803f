// The regions of a stack of matrices that each get a scale, and the threads that work on one.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace wavefit {

struct Region {
  int64_t offset;  // of its first element
  int rows;
  int64_t columns;
};

struct RegionGrid {
  static constexpr int kThreads = 256;
  static constexpr int kVector = 16;  // elements that a thread takes at a time

  int64_t rows;  // of one matrix
  int64_t columns;
  int region_rows;
  int64_t region_columns;
  int64_t down;  // regions in one matrix
  int64_t across;
  int64_t count;
  int team_threads;  // a power of two up to a warp, or the whole workgroup
  int row_threads;   // how many of a team share a row

  [[nodiscard]] WF_HOST_DEVICE int teams() const { return kThreads / team_threads; }

  [[nodiscard]] WF_HOST_DEVICE Region region(int64_t index) const {
    const int64_t region_row = across == 1 ? index : index / across;
    const int64_t matrix = region_rows == 1 ? 0 : region_row / down;
    const int64_t row = (region_row - matrix * down) * region_rows;
    const int64_t column = (index - region_row * across) * region_columns;
    return {(matrix * rows + row) * columns + column,
            region_rows == 1 ? 1 : static_cast<int>(min(rows - row, region_rows)),
            min(columns - column, region_columns)};
  }
};

// One scale for a whole tensor takes a launch that measures and a launch that rounds.
enum class Quantize8Pass : uint8_t { kBoth, kMeasure, kRound };

}  // namespace wavefit
