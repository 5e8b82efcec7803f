// What the two tensor-core 4-bit GEMMs share: how work is divided, and two maps of shared memory.
#pragma once

#include "core/arithmetic.h"
#include "layout/four_bit.h"

namespace wavefit {

// How a workgroup's warps divide its work.
struct WarpGrid {
  int row_warps;  // warps side by side along N, which share activations
  int slices;     // warps that take turns along K, whose sums are added at the end

  [[nodiscard]] WF_HOST_DEVICE constexpr int count() const { return row_warps * slices; }
};

// How a problem is dealt to workgroups. The workgroup index runs over token tiles first, so that
// neighbours share weights in L2, then over splits, phases and groups of rows.
struct TileSchedule {
  WarpGrid warps;
  int token_tiles;
  int splits;  // parts of K, whose sums go through the workspace if there is more than one
  int group_rows;
  int split_depth;
  int stages;  // steps that shared memory holds
};

// Shared memory starts with these. The pair table has a row for each value of a packed byte and,
// in that row, a copy of its two 16-bit values for each bank, so that no lookup conflicts.
struct DecodeTables {
  static constexpr int kPairRowBytes = 128;
  static constexpr int kNestedCode = 256 * kPairRowBytes;
  static constexpr int kBytes = kNestedCode + 4 * kNestedCodeSize;
};

// When the main loop is over, the warps' sums overwrite shared memory.
class SumMap {
 public:
  // Four more floats put the tokens of one store instruction in different banks.
  WF_HOST_DEVICE constexpr SumMap(int rows, int tokens, int base = 0)
      : base_(base), pitch_(4 * (round_up(rows, 32) + 4)), tokens_(tokens) {}

  [[nodiscard]] WF_HOST_DEVICE constexpr int at(int slice, int token, int row) const {
    return base_ + (slice * tokens_ + token) * pitch_ + 4 * row;
  }
  [[nodiscard]] constexpr int bytes(int slices) const { return slices * tokens_ * pitch_; }

 private:
  int base_;
  int pitch_;
  int tokens_;
};

}  // namespace wavefit
