// The operations that stand between a transformer's GEMMs and go a row at a time.
#pragma once

#include "core/matrix.h"
#include "formats/eight_bit.h"
#include "ops/common/prefetch.h"

namespace wavefit {

enum class RowOp : uint8_t { kRmsNorm, kSwiglu };

// The result is rounded to `type`. With `scales`, that is then quantised with a scale for each row.
struct RowOperands {
  RowOp op;
  FloatType type;
  Matrix x;
  Matrix factor;  // the norm's weight, with a row stride of 0, or SwiGLU's `up`
  Matrix out;
  float* scales;
  Format8 format;
  float eps;
  int64_t rows;
  int columns;
};

inline constexpr int kMaxRowThreads = 1024;
inline constexpr int kMaxRowLength = 1 << 30;

struct RowParams : RowOperands {
  Prefetch prefetch;
};

struct RowVariant {
  FloatType type;
  RowOp op;
  bool aligned;  // every row is contiguous, starts on 16 bytes and has a multiple of 8 elements

  bool operator==(const RowVariant&) const = default;
};

}  // namespace wavefit
