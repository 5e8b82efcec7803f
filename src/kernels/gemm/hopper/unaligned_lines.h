// Stores staged 16-bit results to lines that start anywhere. L2 is slow to take part of a sector,
// so the stores follow the output's alignment and not the tile's.
#pragma once

#include "kernels/gemm/epilogue.h"
#include "layout/hopper_gemm.h"

namespace wavefit {

// Up to 16 lines, of which 64 elements are staged. If `RowMajor` those are the latest 64, as a ring
// in the warp's own staging. If not, each warp of the warpgroup has 16 of them.
template <bool RowMajor>
class UnalignedLines {
 public:
  static constexpr int kWindow = 32;  // elements

  WF_DEVICE UnalignedLines(const TileTarget& target, int first_line, int first_element, int staged)
      : data_(target.out.data + first_line * target.out.line_stride + 2 * first_element),
        line_stride_(target.out.line_stride),
        lines_(lesser(target.lines - first_line, 16)),
        length_(RowMajor ? target.length : lesser(target.length - first_element, 64)),
        staged_(staged),
        first_staged_line_(RowMajor ? 0 : first_line % 64) {}

  // Stores each line's whole vectors in the aligned window that holds element `first`, which is a
  // multiple of kWindow. So the window before that element must still be staged.
  WF_DEVICE void store_window(int first) const {
    const int lane = isa::fresh_lane();
    WF_NO_UNROLL
    for (int line = lane / 4; line < lines_; line += 8) {
      char* start = data_ + line * line_stride_;
      const int element = first - lead(start) + lane % 4 * 8;
      isa::store_if(element >= 0 && element + 8 <= length_, start + 2 * element,
                    staged_vector(line, element));
    }
  }

  // Stores the elements that share a vector with what lies before each line, or after it.
  WF_DEVICE void store_end(bool last) const {
    const int lane = isa::fresh_lane();
    const int element = lane % 8 + (last ? length_ - 8 : 0);
    WF_NO_UNROLL
    for (int line = lane / 8; line < lines_; line += 4) {
      char* start = data_ + line * line_stride_;
      const int vector = element - ((element + lead(start)) & 7);
      const bool alone = vector < 0 || vector + 8 > length_;
      isa::store_if(alone && element >= 0 && element < length_, start + 2 * element,
                    isa::load_shared<uint16_t>(staged_at(line, element)));
    }
  }

 private:
  WF_DEVICE static int lead(const char* start) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(start) / 2 % kWindow);
  }

  [[nodiscard]] WF_DEVICE int staged_at(int line, int element) const {
    if constexpr (RowMajor) return staged_ + staged_chunk_offset(line * 128 + 2 * (element & 63));
    return staged_ + (element >> 4 & 3) * HopperShape::kStagingBytes +
           staged_chunk_offset((first_staged_line_ + line) * 32 + 2 * (element & 15));
  }

  // Two whole vectors would take more registers than the main loop leaves.
  [[nodiscard]] WF_DEVICE Words<4> staged_vector(int line, int element) const {
    Words<2> pieces[3];
    WF_UNROLL
    for (int i = 0; i < 3; ++i)
      pieces[i] = isa::load_shared<Words<2>>(staged_at(line, (element & -4) + 4 * i));
    uint32_t words[5];
    WF_UNROLL
    for (int i = 0; i < 5; ++i)
      words[i] = (element & 2) != 0 ? pieces[(i + 1) / 2][(i + 1) % 2] : pieces[i / 2][i % 2];
    Words<4> vector;
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      vector[i] = isa::funnel_shift(words[i], words[i + 1], 16 * (element & 1));
    return vector;
  }

  char* data_;
  int64_t line_stride_;
  int lines_;
  int length_;
  int staged_;
  int first_staged_line_;
};

}  // namespace wavefit
