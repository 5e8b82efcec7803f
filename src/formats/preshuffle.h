// The preshuffled layout: cells of 16 rows by 16 bytes, which follow each other along K. Four cells
// are one operand of a 64-lane MMA, with lane l's 16 bytes at 16 * l. Rows are padded to whole
// cells and K to two of them, with zeros.
#pragma once

#include "core/arithmetic.h"

namespace wavefit::preshuffle {

inline constexpr int kCellRows = 16;
inline constexpr int kVectorBytes = 16;  // of one row, in one cell
inline constexpr int kCellBytes = kCellRows * kVectorBytes;
inline constexpr int kPitchAlignment = 32;

WF_HOST_DEVICE constexpr int64_t padded_rows(int64_t rows) { return round_up(rows, kCellRows); }

// The bytes of a padded row.
WF_HOST_DEVICE constexpr int64_t pitch(int64_t k, int element_bytes) {
  return round_up(k * element_bytes, kPitchAlignment);
}

// Where a byte of a row lies in its matrix.
WF_HOST_DEVICE constexpr int64_t offset(int64_t row, int64_t byte, int64_t pitch) {
  return row / kCellRows * kCellRows * pitch + byte / kVectorBytes * kCellBytes +
         row % kCellRows * kVectorBytes + byte % kVectorBytes;
}

struct Coords {
  int64_t row;
  int64_t byte;
};

// The inverse, for the start of a 16-byte vector. Rows count on through a stack of padded matrices.
WF_HOST_DEVICE constexpr Coords coords_of_vector(int64_t vector, int64_t pitch) {
  const int64_t strip_vectors = kCellRows * pitch / kVectorBytes;
  const int64_t strip = vector / strip_vectors;
  const int64_t within = vector - strip * strip_vectors;
  return {strip * kCellRows + within % kCellRows, within / kCellRows * kVectorBytes};
}

}  // namespace wavefit::preshuffle
