#include "plan/gemm_problem.h"

#include <utility>

#include "layout/four_bit.h"

namespace wavefit {
namespace {

// Main loops hold a stride's bytes in 32 bits, and the copy engine a batch stride's in 40.
constexpr int64_t kMaxLeadingStride = int64_t{1} << 30;
constexpr int64_t kMaxBatchStride = int64_t{1} << 39;

// `vector` is the elements in 16 bytes. A stride along an axis of one element never counts.
OperandForm form_of(const MatrixStack& operand, const void* start, int vector, int lines,
                    const Product& product) {
  const int depth = product.depth;
  const int batches = operand.batch_stride == 0 ? 1 : product.batches;
  const auto form = [&](Contiguous contiguous, int runs, int length, int64_t inner) {
    const int64_t stride = runs > 1 ? leading_stride(operand, contiguous) : vector;
    const int64_t batch_stride = batches > 1 ? operand.batch_stride : 0;
    const bool usable = (inner == 1 || length == 1) && stride > 0 && stride < kMaxLeadingStride &&
                        batch_stride >= 0 && batch_stride < kMaxBatchStride;
    const bool aligned = is_aligned(start, 16) && (stride | batch_stride) % vector == 0;
    return OperandForm{usable ? contiguous : Contiguous::kNeither, usable && aligned, batches};
  };
  const OperandForm by_depth = form(Contiguous::kDepth, lines, depth, operand.column_stride);
  const OperandForm by_lines = form(Contiguous::kLines, depth, lines, operand.row_stride);
  if (by_depth.aligned || by_lines.contiguous == Contiguous::kNeither) return by_depth;
  return by_lines.aligned || by_depth.contiguous == Contiguous::kNeither || lines > depth
             ? by_lines
             : by_depth;
}

}  // namespace

GemmProblem GemmProblem::transposed() const {
  GemmProblem other = *this;
  std::swap(other.rows, other.columns);
  std::swap(other.left, other.right);
  other.out_is_row_major = !out_is_row_major;
  other.ragged = wavefit::transposed(ragged);
  return other;
}

GemmProblem problem_of(const Product& product, GemmWishes wishes, const void* packed) {
  const bool four_bit = packed != nullptr;
  return {.rows = product.rows,
          .columns = product.columns,
          .depth = product.depth,
          .batches = product.batches,
          .type = product.type,
          .left = form_of(product.left, four_bit ? packed : product.left.data,
                          four_bit ? kChunkElements : 8, product.rows, product),
          .right = form_of(product.right, product.right.data, 8, product.columns, product),
          .out_is_row_major = product.out_is_row_major(),
          .ragged = product.ragged,
          .four_bit = four_bit,
          .wishes = wishes};
}

int64_t leading_stride(const MatrixStack& operand, Contiguous contiguous) {
  return contiguous == Contiguous::kLines ? operand.column_stride : operand.row_stride;
}

}  // namespace wavefit
