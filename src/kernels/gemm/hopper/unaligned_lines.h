// Stores staged 16-bit results to lines that start anywhere. The stores follow the output's
// alignment and not the tile's, so that they are wide and fill whole sectors.
#pragma once

#include "kernels/gemm/epilogue.h"
#include "kernels/unaligned.h"
#include "layout/hopper_gemm.h"

namespace wavefit {

// Sixteen lines, of which 64 elements are staged. If `RowMajor` those are the latest 64, as a ring
// in the warp's own staging. If not, each warp of the warpgroup has 16 of them.
template <bool RowMajor>
class UnalignedLines {
 public:
  static constexpr int kWindow = 32;  // elements

  WF_DEVICE UnalignedLines(const TileTarget& target, int first_line, int first_element, int staged)
      : data_(target.out.data + first_line * target.out.line_stride + 2 * first_element),
        line_stride_(target.out.line_stride),
        lines_(target.lines - first_line),
        length_(RowMajor ? target.length : lesser(target.length - first_element, kStaged)),
        staged_(staged),
        first_staged_line_(RowMajor ? 0 : first_line),
        lane_(isa::fresh_lane()),
        first_lead_(static_cast<unsigned>(reinterpret_cast<uintptr_t>(data_)) / 2) {}

  // Moves on by a chunk's lines. They are as aligned as those before.
  WF_DEVICE void advance() {
    data_ += kStaged * line_stride_;
    lines_ -= kStaged;
  }

  // Stores each line's whole vectors in the aligned window that holds element `first`, which is a
  // multiple of kWindow. In a ring, the window before that element must still be staged. Otherwise
  // what lies before the line's start wraps around to its end.
  WF_DEVICE void store_window(int first) const {
    Words<4> vectors[2][2];
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int line = lane_ / 4 + i / 2 * 8;
      vectors[i / 2][i % 2] = isa::load_shared<Words<4>>(
          staged_at(line, (element_in_window(line) & -8) + i % 2 * 8, first));
    }
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int line = lane_ / 4 + i * 8;
      const int own = element_in_window(line);
      const int element = RowMajor ? first + own : (first + own) & (kStaged - 1);
      isa::store_if(has(line | outside(element, 8)), at(line, element),
                    shift_bytes(vectors[i][0], vectors[i][1], 2 * (own & 7)));
    }
  }

  // Stores the elements that share a vector with what lies before each line, or after it.
  WF_DEVICE void store_end(bool last) const {
    const int element = lane_ % 8 + (last ? length_ - 8 : 0);
    uint16_t values[4];
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      values[i] = isa::load_shared<uint16_t>(staged_at(lane_ / 8 + 4 * i, element, 0));
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int line = lane_ / 8 + 4 * i;
      const int vector = element - ((element + lead(line)) & 7);
      isa::store_if(has(line | ~outside(vector, 8) | outside(element, 1)), at(line, element),
                    values[i]);
    }
  }

 private:
  static constexpr int kStaged = 2 * kWindow;

  [[nodiscard]] WF_DEVICE char* at(int line, int element) const {
    return data_ + line * line_stride_ + 2 * int64_t{element};
  }

  // All ones unless `count` elements from `first` on are in a line. The main loop has too few
  // predicates to spare for a bool.
  [[nodiscard]] WF_DEVICE int outside(int first, int count) const {
    return (first | (length_ - count - first)) >> 31;
  }
  [[nodiscard]] WF_DEVICE bool has(int line) const {
    return static_cast<unsigned>(line) < static_cast<unsigned>(greater(lines_, 0));
  }

  // How far into a window the line starts.
  [[nodiscard]] WF_DEVICE int lead(int line) const {
    return static_cast<int>((first_lead_ + line * (static_cast<unsigned>(line_stride_) / 2)) %
                            kWindow);
  }
  [[nodiscard]] WF_DEVICE int element_in_window(int line) const {
    return lane_ % 4 * 8 - lead(line);
  }

  // Of element `window + element`.
  [[nodiscard]] WF_DEVICE int staged_at(int line, int element, int window) const {
    element = (element ^ window) & (kStaged - 1);
    if constexpr (RowMajor) return staged_ + staged_chunk_offset(line * 128 + 2 * element);
    return staged_ + element / 16 * HopperShape::kStagingBytes +
           staged_chunk_offset((first_staged_line_ + line) * 32 + element % 16 * 2);
  }

  char* data_;
  int64_t line_stride_;
  int lines_;
  int length_;
  int staged_;
  int first_staged_line_;
  int lane_;
  unsigned first_lead_;
};

}  // namespace wavefit
