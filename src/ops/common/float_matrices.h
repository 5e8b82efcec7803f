// The input of the operations that round to 8 bits.
#pragma once

#include "core/matrix.h"
#include "formats/eight_bit.h"

namespace wavefit {

// A contiguous stack of matrices, and the format to round it to.
struct FloatMatrices {
  ByteRange bytes;
  int64_t count;
  int64_t rows;
  int64_t columns;
  FloatType type;
  Type8 target;

  [[nodiscard]] int64_t elements() const { return count * rows * columns; }
};

}  // namespace wavefit
