// What a planner needs to know of a product: all but its addresses.
#pragma once

#include "core/product.h"

namespace wavefit {

// The axis of an operand whose neighbours touch in memory.
enum class Contiguous : uint8_t { kDepth, kLines, kNeither };

struct OperandForm {
  Contiguous contiguous = Contiguous::kDepth;
  bool aligned = true;  // it starts on 16 bytes, and its other strides are multiples of that
  int batches = 1;      // that differ

  bool operator==(const OperandForm&) const = default;
};

// What the caller asks for, beyond the result.
struct GemmWishes {
  bool batch_invariant = false;  // the depth is never split, so no sum's order depends on the shape
  bool always_check = false;     // bounds checks even where the shape needs none

  bool operator==(const GemmWishes&) const = default;
};

struct GemmProblem {
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int batches = 1;
  FloatType type = FloatType::kBf16;
  OperandForm left;
  OperandForm right;
  bool out_is_row_major = true;
  Ragged ragged = Ragged::kNone;
  bool four_bit = false;  // the left operand, which is aligned if it starts on 16 bytes and its
                          // stored rows are whole chunks
  GemmWishes wishes;

  bool operator==(const GemmProblem&) const = default;

  [[nodiscard]] GemmProblem transposed() const;
};

// `packed` is the left operand's bytes if that is a 4-bit weight, and else null.
GemmProblem problem_of(const Product& product, GemmWishes wishes, const void* packed = nullptr);

// The distance between an operand's contiguous runs, in elements.
int64_t leading_stride(const MatrixStack& operand, Contiguous contiguous);

}  // namespace wavefit
