// Checked operands of the transposes and of 8-bit quantising.
#pragma once

#include "core/operands.h"
#include "layout/eight_bit.h"

namespace wavefit {

struct TransposeOperands {
  const uint8_t* in;
  uint8_t* out;
  ByteRange readable;  // from the input's first byte to its last
  bool high_nibble_first;
};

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

struct CastTransposeOperands {
  FloatMatrices x;
  const float* scale_address;  // on the device; null to use `scale`
  float scale;
  uint8_t* plain;
  uint8_t* transposed;
  float* amax;
};

struct Quantize8Operands {
  FloatMatrices a;
  Scaling scaling;
  uint8_t* out;
  float* scales;
};

}  // namespace wavefit
