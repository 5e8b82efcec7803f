// The preshuffled layout: cells of 16 lines by 16 bytes, which follow each other along the depth.
// Four cells are one operand of a 64-lane matrix instruction, with lane l's 16 bytes at 16 * l.
// Lines are padded to whole cells and the depth to two of them, with zeros.
#pragma once

#include "core/arithmetic.h"

namespace wavefit::preshuffle {

inline constexpr int kCellRows = 16;
inline constexpr int kPieceBytes = 16;  // of one line, in one cell
inline constexpr int kCellBytes = kCellRows * kPieceBytes;
inline constexpr int kDepthMultipleBytes = 32;

WF_HOST_DEVICE constexpr int64_t padded_rows(int64_t lines) { return round_up(lines, kCellRows); }

// The bytes of a padded line.
WF_HOST_DEVICE constexpr int64_t pitch(int64_t depth, int element_bytes) {
  return round_up(depth * element_bytes, kDepthMultipleBytes);
}

// Where a byte of a line lies in its matrix.
WF_HOST_DEVICE constexpr int64_t offset(int64_t line, int64_t byte, int64_t pitch) {
  return line / kCellRows * kCellRows * pitch + byte / kPieceBytes * kCellBytes +
         line % kCellRows * kPieceBytes + byte % kPieceBytes;
}

struct Place {
  int64_t line;
  int64_t byte;
};

// The inverse, for the start of a piece. Lines count on through a stack of padded matrices.
WF_HOST_DEVICE constexpr Place place_of_piece(int64_t piece, int64_t pitch) {
  const int64_t strip_pieces = kCellRows * pitch / kPieceBytes;
  const int64_t strip = piece / strip_pieces;
  const int64_t within = piece - strip * strip_pieces;
  return {strip * kCellRows + within % kCellRows, within / kCellRows * kPieceBytes};
}

}  // namespace wavefit::preshuffle
