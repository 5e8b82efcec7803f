// What the host passes to the transpose kernels.
#pragma once

#include "core/matrix.h"
#include "formats/eight_bit.h"
#include "ops/transpose/gather_config.h"

namespace wavefit {

struct TransposeParams {
  const uint8_t* in;
  uint8_t* out;
  ByteRange readable;  // loads of aligned vectors are clipped to it
  TileWalk walk;
  uint32_t first_tile;  // of this launch
  int nibble_flip;      // 1 if elements are nibbles and the high one comes first
};

// The axes that make a packed tile's rows or columns, innermost first. They are contiguous on one
// side, and have these steps, in bytes, on the other.
struct AxisSpan {
  int rank;
  Divisor sizes[kMaxAxes - 1];  // the last is unused
  int64_t steps[kMaxAxes - 1];
};

// The walk's edge axes are the rows', then the columns'.
struct PackedMatrix {
  int64_t rows;
  int64_t columns;
  int halo_bytes;
  bool aligned_inputs;
  AxisSpan row_axes;
  AxisSpan column_axes;
};

struct PackedTransposeParams : TransposeParams {
  PackedMatrix matrix;
};

struct GatherTransposeParams : TransposeParams {
  GatherTile tile;
  bool has_whole_vectors;  // `readable` starts and ends on 16 bytes
};

// The walk and the matrix describe the 8-bit result, as if it were the input.
struct CastTransposeParams : PackedTransposeParams {
  uint8_t* plain;
  int64_t count;               // of elements
  int64_t share;               // of them, for each tile of a ragged cast
  const float* scale_address;  // null to use `scale`
  float scale;
  uint32_t* amax;
  Format8 format;
};

struct ClearParams {
  uint32_t* word;
};

}  // namespace wavefit
