// Keeps wide loads of 4-bit rows aligned for any K.
//
// Rows are stored with no padding, so row r starts at the offset (r * K) % alignment, in elements.
// Rows with the same offset form an alignment class. A workgroup takes rows of one class, reads
// each from the boundary before it, and puts `offset` zeros in front of the activations. When
// `alignment` divides K there is one class, with offset 0.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "formats/bnb4.h"

namespace wavefit {

constexpr int class_count(int n, int k, int alignment) {
  return k % alignment == 0 ? 1 : min(alignment / (k & -k), n);  // alignment is a power of two
}

// Every `classes`-th row of a weight stored [n, k], from row `first` on.
class AlignmentClass {
 public:
  WF_HOST_DEVICE AlignmentClass(int n, int k, int alignment, int classes, int first)
      : classes_(classes),
        first_(first),
        rows_(ceil_div(n - first, classes)),
        offset_(static_cast<int>(int64_t{first} * k & (alignment - 1))),
        first_chunk_(static_cast<uint32_t>((int64_t{first} * k - offset_) >> kChunkShift)),
        chunk_stride_(static_cast<uint32_t>(int64_t{classes} * k >> kChunkShift)) {}

  [[nodiscard]] WF_HOST_DEVICE int rows() const { return rows_; }
  [[nodiscard]] WF_HOST_DEVICE int offset() const { return offset_; }

  // The weight's row for this class's row `index`.
  [[nodiscard]] WF_HOST_DEVICE int row(int index) const { return first_ + index * classes_; }

  // How many of this class's rows lie before the weight's `row`.
  [[nodiscard]] WF_HOST_DEVICE int rows_before(int row) const {
    return ceil_div(row - first_, classes_);
  }

  // The chunk at the boundary before the class's row `index`.
  [[nodiscard]] WF_HOST_DEVICE uint32_t first_chunk(int index) const {
    return first_chunk_ + static_cast<uint32_t>(index) * chunk_stride_;
  }

 private:
  int classes_;
  int first_;
  int rows_;
  int offset_;
  uint32_t first_chunk_;
  uint32_t chunk_stride_;
};

// TMA can shift 16-bit activations only by whole vectors, so shifted copies supply the rest of an
// offset. Copy i has i * `step` zeros in front of every token.
struct ShiftedTokens {
  int step;
  int pitch;

  static constexpr ShiftedTokens of(int k) { return {min(k & -k, 8), round_up(k + 7, 64)}; }

  [[nodiscard]] constexpr int copies() const { return 8 / step; }
  [[nodiscard]] constexpr int64_t copy_bytes(int64_t tokens) const { return 2 * tokens * pitch; }
};

// The layout of the unaligned kernel's partials. A class's rows are not neighbours in the output,
// so eight tokens of a row lie together and fill a sector.
struct UnalignedPartials {
  static constexpr int kTokens = 8;

  int tokens;
  int rows;

  [[nodiscard]] WF_HOST_DEVICE constexpr int index(int split, int token, int row) const {
    return ((split * ceil_div(tokens, kTokens) + token / kTokens) * rows + row) * kTokens +
           token % kTokens;
  }
};

}  // namespace wavefit
