// Stores staged 16-bit results to lines that start anywhere. The stores follow the output's
// alignment and not the tile's, so that they are wide and fill whole sectors.
#pragma once

#include "ops/common/device/unaligned.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

// Eight lines, of which 128 elements are staged. If `Streams` those are the latest 128, as a ring.
// If not, they are all that a line has.
template <bool Streams>
class UnalignedLines {
 public:
  static constexpr int kLines = 8;
  static constexpr int kWindow = 64;  // elements, which fill a line of the cache

  // Where an element is staged. Neither eight vectors of a line nor one of each line share a bank.
  WF_DEVICE static int place(int line, int element) {
    return line * 2 * kStaged + (2 * (element & (kStaged - 1)) ^ line % 8U * 16);
  }

  WF_DEVICE UnalignedLines(const OutputTile& output, int first_line, int staged)
      : data_(output.out.data + first_line * output.out.outer_stride),
        line_stride_(output.out.outer_stride),
        lines_(output.outer - first_line),
        length_(output.inner),
        staged_(staged),
        lane_(isa::fresh_lane()),
        first_lead_(static_cast<unsigned>(reinterpret_cast<uintptr_t>(data_)) / 2) {}

  // Moves on by a window's count of lines. They are as aligned as those before.
  WF_DEVICE void advance() {
    data_ += kWindow * line_stride_;
    lines_ -= kWindow;
  }

  // Stores each line's whole vectors in the aligned window that holds element `first`, which is a
  // multiple of kWindow. In a ring, the window before that element must still be staged. Otherwise
  // what lies before the line's start wraps around to its end.
  WF_DEVICE void store_window(int first) const {
    Words<4> vectors[2][2];
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int line = own_line(i / 2);
      vectors[i / 2][i % 2] = isa::load_shared<Words<4>>(
          staged_at(line, (element_in_window(line) & -8) + i % 2 * 8, first));
    }
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int line = own_line(i);
      const int own = element_in_window(line);
      const int element = Streams ? first + own : (first + own) & (kStaged - 1);
      isa::store_if(has(line | outside(element, 8)), at(line, element),
                    shift_bytes(vectors[i][0], vectors[i][1], 2 * (own & 7)));
    }
  }

  // Stores the elements that share a vector with what lies before each line, or after it.
  WF_DEVICE void store_end(bool last) const {
    const int element = lane_ % 8 + (last ? length_ - 8 : 0);
    uint16_t values[2];
    WF_UNROLL
    for (int i = 0; i < 2; ++i)
      values[i] = isa::load_shared<uint16_t>(staged_at(own_line(i), element, 0));
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int line = own_line(i);
      const int vector = element - ((element + lead(line)) & 7);
      isa::store_if(has(line | ~outside(vector, 8) | outside(element, 1)), at(line, element),
                    values[i]);
    }
  }

 private:
  static constexpr int kStaged = 2 * kWindow;
  static_assert(kLines * 2 * kStaged == HopperShape::kStagingBytes);

  [[nodiscard]] WF_DEVICE int own_line(int turn) const { return lane_ / 8 + 4 * turn; }

  [[nodiscard]] WF_DEVICE char* at(int line, int element) const {
    return data_ + line * line_stride_ + 2 * int64_t{element};
  }

  // All ones unless `count` elements from `first` on are in a line. The main loop has too few
  // predicates to spare for a bool.
  [[nodiscard]] WF_DEVICE int outside(int first, int count) const {
    return (first | (length_ - count - first)) >> 31;
  }
  [[nodiscard]] WF_DEVICE bool has(int line) const {
    return static_cast<unsigned>(line) < static_cast<unsigned>(max(lines_, 0));
  }

  // How far into a window the line starts.
  [[nodiscard]] WF_DEVICE int lead(int line) const {
    return static_cast<int>((first_lead_ + line * (static_cast<unsigned>(line_stride_) / 2)) %
                            kWindow);
  }
  [[nodiscard]] WF_DEVICE int element_in_window(int line) const {
    return lane_ % 8 * 8 - lead(line);
  }

  // Of element `window + element`.
  [[nodiscard]] WF_DEVICE int staged_at(int line, int element, int window) const {
    return staged_ + place(line, element ^ window);
  }

  char* data_;
  int64_t line_stride_;
  int lines_;
  int length_;
  int staged_;
  int lane_;
  unsigned first_lead_;
};

}  // namespace wavefit
