// Loads a thread's 16-byte vectors of a plain or preshuffled operand, from the last K block back.
#pragma once

#include "formats/preshuffle.h"
#include "ops/matmul/common/device/tile.h"

namespace wavefit::scaled {

// A K block has `BlockVectors` in each row. A thread loads `Rows` rows, and in each the vectors
// that are `Spacing` apart.
template <int ElementBytes, int Rows, int BlockVectors, int Spacing>
class VectorLoader {
 public:
  static constexpr int kPerRow = BlockVectors / Spacing;

  struct KBlock {
    Words<4> vectors[Rows][kPerRow];
  };

  // Starts at the K block that begins at `k`. `row_of` gives each of the thread's rows.
  template <class RowOf>
  WF_DEVICE VectorLoader(const MatrixStack& operand, bool preshuffled, int batch, unsigned k,
                         int first, const RowOf& row_of)
      : first_(first),
        stride_(isa::opaque_uniform(preshuffled ? preshuffle::kCellBytes : kVectorBytes)) {
    const uint64_t vector = k / (kVectorBytes / ElementBytes) + first;
    const uint8_t* start = static_cast<const uint8_t*>(operand.data) +
                           ElementBytes * operand.index(batch, 0, 0) + vector * stride_;
    WF_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const unsigned row = row_of(i);
      const unsigned in_cell = preshuffled ? row % preshuffle::kCellRows : 0;
      rows_[i] = start + ElementBytes * operand.index(0, row - in_cell, 0) + kVectorBytes * in_cell;
    }
  }

  // Loads a K block that has only `bytes` of each row, with zeros for the rest.
  template <bool EndsAnywhere>
  WF_DEVICE void load_residue(KBlock& to, int bytes) const {
    const int whole = bytes / kVectorBytes - first_;
    WF_UNROLL
    for (int i = 0; i < Rows * kPerRow; ++i) {
      const int which = kPerRow - 1 - i / Rows;
      to.vectors[i % Rows][which] =
          isa::load<Words<4>>(which * Spacing < whole ? address(i % Rows, which) : isa::zeros());
    }
    if (EndsAnywhere && bytes % kVectorBytes != 0 && whole >= 0 && whole % Spacing == 0)
      gather_ends(to, whole / Spacing, bytes % kVectorBytes);
  }

  // If no earlier K block `exists`, all later loads repeat one that was just made. That spares the
  // loop a branch around them.
  WF_DEVICE void move_back(bool exists, int blocks = 1) {
    stride_ = exists ? stride_ : 0;
    WF_UNROLL
    for (const uint8_t*& row : rows_) row -= blocks * BlockVectors * stride_;
  }

  WF_DEVICE void load(KBlock& to, int row, int which) const {
    to.vectors[row][which] = isa::load<Words<4>>(address(row, which));
  }

 private:
  static constexpr int kVectorBytes = preshuffle::kVectorBytes;

  [[nodiscard]] WF_DEVICE const uint8_t* address(int row, int which) const {
    return rows_[row] + which * Spacing * stride_;
  }

  // The vector in which the rows end. What follows them may be NaN, or unmapped.
  WF_DEVICE void gather_ends(KBlock& to, int which, int bytes) const {
    Words<4> ends[Rows] = {};
    WF_NO_UNROLL
    for (int byte = bytes - 1; byte >= 0; --byte) {
      WF_UNROLL
      for (int row = 0; row < Rows; ++row) {
        Words<4>& end = ends[row];
        const auto next = isa::load<uint8_t>(address(row, which) + byte);
        end = {{end[0] << 8 | next, isa::funnel_shift(end[0], end[1], 24),
                isa::funnel_shift(end[1], end[2], 24), isa::funnel_shift(end[2], end[3], 24)}};
      }
    }
    WF_UNROLL
    for (int i = 0; i < Rows * kPerRow * 4; ++i) {
      const int row = i / 4 / kPerRow;
      const int own = i / 4 % kPerRow;
      to.vectors[row][own][i % 4] |= own == which ? ends[row][i % 4] : 0;
    }
  }

  const uint8_t* rows_[Rows];
  int first_;
  unsigned stride_;
};

}  // namespace wavefit::scaled
