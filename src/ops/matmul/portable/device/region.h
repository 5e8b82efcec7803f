// The part of an operand that a tile needs, and how much of it wide accesses can fetch.
#pragma once

#include "ops/matmul/common/device/tile.h"
#include "ops/matmul/portable/operand_tile.h"

namespace wavefit::portable {

// A tile's depth, counted from the start of its first step.
struct DepthRange {
  int origin;  // in the product
  int begin;   // under 8: a group that starts within a vector steps from that vector's start
  int end;
};

// A tile's lines in an operand.
struct OperandView {
  MatrixStack stack;
  int batch;
  int first_line;
  int lines;
  int all_lines;  // of the operand
  int all_depth;
  DepthRange depth;

  [[nodiscard]] WF_DEVICE int64_t index(Spot spot) const {
    return stack.index(batch, first_line + spot.line, depth.origin + spot.depth);
  }
};

template <OperandTile O>
WF_DEVICE OperandView view_of(const Matmul& matmul, const GemmTile& tile, const DepthRange& depth) {
  if constexpr (O.is_right) {
    return {matmul.mma_b, tile.batch, tile.column, tile.columns, matmul.n, matmul.k, depth};
  } else {
    return {matmul.mma_a, tile.batch, tile.row, tile.rows, matmul.m, matmul.k, depth};
  }
}

// Which places a checked fetch takes, counted from some first one.
struct FetchMask {
  int lines;
  int first_depth;  // from the first that it takes
  unsigned depths;

  [[nodiscard]] WF_DEVICE bool takes(int step_depth, Spot spot) const {
    const unsigned depth = first_depth + step_depth + spot.depth;  // huge if it is too early
    return spot.line < lines && depth < depths;
  }
};

// Wide accesses fetch whole units of a run, between two depths. Beside a run of lines they may
// bring lines that the tile lacks, which reach no result. Beside a run of depth they may not.
template <OperandTile O>
class Region {
 public:
  static constexpr int kUnit =
      O.feed == Feed::kDecoded ? kChunkElements : OperandTile::kVectorLength;

  WF_DEVICE static int64_t run_stride(const OperandView& view) {
    return O.mn_major ? view.stack.column_stride : view.stack.row_stride;
  }

  // `aligned` says whether the tile's first element lies where a wide access may start.
  WF_DEVICE Region(const OperandView& view, bool aligned) : lines_(view.lines) {
    // A realigned vector comes from the two aligned ones around it.
    constexpr int kReach = O.feed == Feed::kRealigned ? kUnit : 0;
    const DepthRange& depth = view.depth;
    const int left_in_operand = view.all_depth - depth.origin;
    const bool at_start = kReach > 0 && depth.origin == 0;
    int end = depth.end;
    if constexpr (O.mn_major) {
      // What overhangs a run is inside the operand, except beside its first and last runs.
      const bool before = at_start && view.first_line < kReach;
      const bool after = view.first_line + round_up(lines_, kUnit) + kReach > view.all_lines;
      begin_ = max(depth.begin, before ? 1 : 0);
      if (after) end = min(end, left_in_operand - 1);
    } else {
      begin_ = depth.begin > 0 || at_start ? kUnit : 0;
      end = min(end, left_in_operand - kReach) & -kUnit;
    }
    const int64_t stride = run_stride(view);
    const int64_t inner = O.mn_major ? view.stack.row_stride : view.stack.column_stride;
    const bool one_run = (O.mn_major ? view.all_depth : view.all_lines) == 1;
    const bool steps_well = stride >= kUnit + kReach && stride < int64_t{1} << 30 &&
                            (kReach > 0 || stride % kUnit == 0);
    end_ = aligned && inner == 1 && (one_run || steps_well) ? end : 0;
  }

  [[nodiscard]] WF_DEVICE FetchMask mask_from(Spot first) const {
    return {lines_ - first.line, first.depth - begin_,
            static_cast<unsigned>(max(end_ - begin_, 0))};
  }

  // The steps, from the first, that need no checks.
  [[nodiscard]] WF_DEVICE int whole_steps() const {
    return lines_ == O.lines && begin_ == 0 ? end_ / O.depth : 0;
  }

  // A gap is an element that the mask leaves out. The first step may have some, and so may all
  // from a later one.
  [[nodiscard]] WF_DEVICE bool starts_with_gaps(const DepthRange& depth) const {
    return begin_ > depth.begin;
  }
  [[nodiscard]] WF_DEVICE int first_late_gap(const DepthRange& depth) const {
    return end_ < depth.end ? max(end_, 0) / O.depth : depth.end;
  }

 private:
  int lines_;
  int begin_;
  int end_;
};

}  // namespace wavefit::portable
