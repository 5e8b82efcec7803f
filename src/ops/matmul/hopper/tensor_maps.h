// Describes an aligned or preshuffled operand to TMA.
#pragma once

#include "backends/gpu.h"
#include "ops/matmul/common/problem.h"

namespace wavefit {

// What one copy takes: so many stored rows, and so many bytes of each.
struct Box {
  int rows;
  int row_bytes = kBoxRowBytes;
};

// A stride that is never used must still be a multiple of 16 bytes.
inline int64_t usable_stride(int64_t bytes, int64_t count) { return count > 1 ? bytes : 16; }

// `rows` is the operand's M or N.
TmaShape operand_boxes(const MatrixStack& operand, const OperandForm& form, int rows, Box box,
                       const Matmul& matmul);

}  // namespace wavefit
