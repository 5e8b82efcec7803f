// Describes an aligned or preshuffled operand, or a quantised weight, to TMA.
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

TmaShape code_boxes(const Weight4bit& weight, const OperandForm& form, Box box,
                    const Matmul& matmul);

// The map has two rows of a cell for each of its rows, and the strips for batches.
TmaShape packed_cell_boxes(const PackedWeight& weight, int strips, int cells);

// The map has a row for each strip, and counts pairs of bytes. A box has `row_bytes` of each.
TmaShape record_boxes(const PackedWeight& weight, int strips, int row_bytes);

}  // namespace wavefit
