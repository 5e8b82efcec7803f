// Loads a thread's pieces of an operand, a step at a time from the last, whether the operand is
// plain or preshuffled.
#pragma once

#include "formats/preshuffle.h"
#include "ops/matmul/common/device/tile.h"

namespace wavefit::scaled {

// In each step of `StepPieces`, a thread has pieces of `Lines` lines. Those of one line are
// `Spacing` apart.
template <int ElementBytes, int Lines, int StepPieces, int Spacing>
class PieceLoader {
 public:
  static constexpr int kPerLine = StepPieces / Spacing;

  struct Step {
    Words<4> pieces[Lines][kPerLine];
  };

  // It starts at the step that begins at `depth`. `line_of` gives each of the thread's lines.
  template <class LineOf>
  WF_DEVICE PieceLoader(const MatrixStack& operand, bool preshuffled, int batch, unsigned depth,
                        int first_piece, const LineOf& line_of)
      : first_piece_(first_piece),
        piece_stride_(isa::opaque_uniform(preshuffled ? preshuffle::kCellBytes : kPieceBytes)) {
    const uint64_t piece = depth / (kPieceBytes / ElementBytes) + first_piece;
    const uint8_t* start = static_cast<const uint8_t*>(operand.data) +
                           ElementBytes * operand.index(batch, 0, 0) + piece * piece_stride_;
    WF_UNROLL
    for (int i = 0; i < Lines; ++i) {
      const unsigned line = line_of(i);
      const unsigned in_cell = preshuffled ? line % preshuffle::kCellRows : 0;
      lines_[i] =
          start + ElementBytes * operand.index(0, line - in_cell, 0) + kPieceBytes * in_cell;
    }
  }

  // All of a step that has only `bytes` of each line, with zeros for the rest.
  template <bool EndsAnywhere>
  WF_DEVICE void load_short(Step& to, int bytes) const {
    const int whole = bytes / kPieceBytes - first_piece_;
    WF_UNROLL
    for (int i = 0; i < Lines * kPerLine; ++i) {
      const int which = kPerLine - 1 - i / Lines;
      to.pieces[i % Lines][which] =
          isa::load<Words<4>>(which * Spacing < whole ? address(i % Lines, which) : isa::zeros());
    }
    if (EndsAnywhere && bytes % kPieceBytes != 0 && whole >= 0 && whole % Spacing == 0)
      gather_ends(to, whole / Spacing, bytes % kPieceBytes);
  }

  // If no step `exists` before this one, all later loads repeat one that was just made. That spares
  // the loop a branch around them.
  WF_DEVICE void step_back(bool exists) {
    piece_stride_ = exists ? piece_stride_ : 0;
    WF_UNROLL
    for (const uint8_t*& line : lines_) line -= StepPieces * piece_stride_;
  }

  WF_DEVICE void load(Step& to, int line, int which) const {
    to.pieces[line][which] = isa::load<Words<4>>(address(line, which));
  }

 private:
  static constexpr int kPieceBytes = preshuffle::kPieceBytes;

  [[nodiscard]] WF_DEVICE const uint8_t* address(int line, int which) const {
    return lines_[line] + which * Spacing * piece_stride_;
  }

  // The piece in which the lines end. What follows them may be NaN, or not be there.
  WF_DEVICE void gather_ends(Step& to, int which, int bytes) const {
    Words<4> ends[Lines] = {};
    WF_NO_UNROLL
    for (int byte = bytes - 1; byte >= 0; --byte) {
      WF_UNROLL
      for (int line = 0; line < Lines; ++line) {
        Words<4>& end = ends[line];
        const auto next = isa::load<uint8_t>(address(line, which) + byte);
        end = {{end[0] << 8 | next, isa::funnel_shift(end[0], end[1], 24),
                isa::funnel_shift(end[1], end[2], 24), isa::funnel_shift(end[2], end[3], 24)}};
      }
    }
    WF_UNROLL
    for (int i = 0; i < Lines * kPerLine * 4; ++i) {
      const int line = i / 4 / kPerLine;
      const int own = i / 4 % kPerLine;
      to.pieces[line][own][i % 4] |= own == which ? ends[line][i % 4] : 0;
    }
  }

  const uint8_t* lines_[Lines];
  int first_piece_;
  unsigned piece_stride_;
};

}  // namespace wavefit::scaled
