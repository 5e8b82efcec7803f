#include "ops/matmul/common/problem.h"

#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "formats/bnb4.h"

namespace wavefit {
namespace {

// Main loops hold a stride's bytes in 32 bits, and the copy engine a batch stride's in 40.
constexpr int64_t kMaxLeadingStride = int64_t{1} << 30;
constexpr int64_t kMaxBatchStride = int64_t{1} << 39;

// A stride along an axis of one element never counts.
OperandForm layout_of(const MatrixStack& operand, int lines, int element_bytes,
                      const Product& product) {
  const int vector = 16 / element_bytes;
  if (product.depth == 0) return {};
  const int depth = product.depth;
  const int batches = operand.batch_stride == 0 ? 1 : product.batches;
  const auto form = [&](Contiguous contiguous, int runs, int length, int64_t inner) {
    const int64_t stride = runs > 1 ? leading_stride(operand, contiguous) : vector;
    const int64_t batch_stride = batches > 1 ? operand.batch_stride : 0;
    const bool usable = (inner == 1 || length == 1) && stride > 0 && stride < kMaxLeadingStride &&
                        batch_stride >= 0 && batch_stride < kMaxBatchStride;
    const bool aligned = is_aligned(operand.data, 16) && (stride | batch_stride) % vector == 0;
    const bool far = usable && !aligned &&
                     batch_stride > (INT32_MAX - 1024 - int64_t{length}) / greater(batches - 1, 1);
    return OperandForm{.contiguous = usable ? contiguous : Contiguous::kNeither,
                       .aligned = usable && aligned,
                       .batches = batches,
                       .far_batches = far};
  };
  const OperandForm by_depth = form(Contiguous::kDepth, lines, depth, operand.column_stride);
  if (element_bytes == 1) return by_depth;
  const OperandForm by_lines = form(Contiguous::kLines, depth, lines, operand.row_stride);
  if (by_depth.aligned || by_lines.contiguous == Contiguous::kNeither) return by_depth;
  return by_lines.aligned || by_depth.contiguous == Contiguous::kNeither || lines > depth
             ? by_lines
             : by_depth;
}

OperandForm form_of(const MatrixStack& operand, const Encoding& encoding, int lines,
                    const Product& product) {
  OperandForm form = encoding.preshuffled
                         ? OperandForm{.batches = product.batches, .preshuffled = true}
                         : layout_of(operand, lines, size_of(encoding.type), product);
  form.type = encoding.type;
  form.line_shift = encoding.line_shift;
  return form;
}

OperandForm weight_form(const Product& product, const void* packed) {
  const Contiguous contiguous =
      product.left.column_stride == 1 ? Contiguous::kDepth : Contiguous::kLines;
  const int64_t stored_row = leading_stride(product.left, contiguous);
  const int length = contiguous == Contiguous::kDepth ? product.depth : product.rows;
  return {contiguous,
          is_aligned(packed, kChunkBytes) && (stored_row | length) % kChunkElements == 0 &&
              stored_row < kMaxLeadingStride,
          product.batches, element_type(product.type)};
}

}  // namespace

GemmProblem GemmProblem::transposed() const {
  GemmProblem other = *this;
  std::swap(other.rows, other.columns);
  std::swap(other.left, other.right);
  other.out_is_row_major = !out_is_row_major;
  other.ragged = wavefit::transposed(ragged);
  if (other.list) {
    std::swap(other.list->row_divisor, other.list->column_divisor);
    std::swap(other.list->rows, other.list->columns);
  }
  return other;
}

int GemmProblem::row_divisor() const {
  if (ragged == Ragged::kRows) return 1;
  return list ? list->row_divisor : rows;
}

int GemmProblem::column_divisor() const { return transposed().row_divisor(); }

int GemmProblem::depth_divisor() const {
  if (ragged == Ragged::kDepth) return 1;
  return list ? list->depth_divisor : depth;
}

int64_t GemmProblem::most_tiles(int tile_rows, int tile_columns) const {
  const int64_t down = ceil_div(rows, tile_rows);
  const int64_t across = ceil_div(columns, tile_columns);
  if (ragged == Ragged::kRows) return lesser(down + batches, rows) * across;
  if (ragged == Ragged::kColumns) return down * lesser(across + batches, columns);
  if (!list) return down * across * batches;
  // The most that rounding up to whole tiles adds to an entry.
  const int64_t more_rows = tile_rows - std::gcd(list->row_divisor, tile_rows);
  const int64_t more_columns = tile_columns - std::gcd(list->column_divisor, tile_columns);
  const int64_t padded = list->outputs + more_rows * list->columns + more_columns * list->rows +
                         more_rows * more_columns * batches;
  return lesser(padded / (int64_t{tile_rows} * tile_columns), down * across * batches);
}

GemmProblem problem_of(const ScaledProduct& product, GemmWishes wishes, const Weight4bit* weight) {
  // An empty weight has no bytes to decode, and is as good as an empty 16-bit operand.
  const bool four_bit = weight != nullptr && weight->count > 0;
  // Only FP8 sums that take no scales on the way have anything to gain.
  wishes.fast_accum &=
      product.scale_kind == ScaleKind::kLines && product.left_encoding.type != ElementType::kInt8;
  GemmProblem problem = {
      .rows = product.rows,
      .columns = product.columns,
      .depth = product.depth,
      .batches = product.batches,
      .type = product.type,
      .left = four_bit ? weight_form(product, weight->packed)
                       : form_of(product.left, product.left_encoding, product.rows, product),
      .right = form_of(product.right, product.right_encoding, product.columns, product),
      .out_is_row_major = product.out_is_row_major(),
      .ragged = product.ragged,
      .format = four_bit ? std::optional(weight->format()) : std::nullopt,
      .wishes = wishes,
      .list = {},
      .scale_kind = product.scale_kind};
  // No loop takes ragged tokens that are contiguous beside a preshuffled weight, so they are
  // copied.
  for (OperandForm* form : {&problem.left, &problem.right}) {
    if (problem.is_preshuffled() && problem.is_grouped() && form->by_lines()) {
      form->contiguous = Contiguous::kNeither;
      form->aligned = false;
    }
  }
  return problem;
}

int64_t leading_stride(const MatrixStack& operand, Contiguous contiguous) {
  return contiguous == Contiguous::kLines ? operand.column_stride : operand.row_stride;
}

}  // namespace wavefit
