#include "api/matmul_checks.h"

#include <string_view>

#include "api/boundary.h"
#include "api/eight_bit.h"
#include "api/scaled_operands.h"
#include "api/weight4.h"
#include "ops/matmul/route.h"

namespace wavefit {
namespace {

// No tile is smaller along either axis, so counting outputs in these keeps tiles within an int.
constexpr int64_t kLeastTile = 8;

void check_extent(const char* name, int64_t extent) {
  if (extent < 0 || extent > kMaxExtent)
    refuse(name, " is ", extent, ", but must be from 0 to 2^31 - 2^16");
}

MatrixStack contiguous_stack(int64_t rows, int64_t columns, bool row_major) {
  return {nullptr, rows * columns, row_major ? columns : 1, row_major ? 1 : rows};
}

Ragged ragged_axis(int32_t axis) {
  constexpr Ragged kAxes[] = {Ragged::kNone, Ragged::kM, Ragged::kN, Ragged::kK};
  if (axis < 0 || axis >= std::ssize(kAxes))
    refuse("ragged is ", axis, ", but must be a wavefit_ragged_axis");
  return kAxes[axis];
}

QuantizedWeight described_weight(const wavefit_problem& problem, const MatmulSizes& sizes) {
  if (sizes.ragged != Ragged::kM && sizes.ragged != Ragged::kNone)
    refuse("ragged is ", sizes.ragged == Ragged::kK ? "K" : "N",
           ", but with 4-bit experts it must be M or none");
  const bool transpose = problem.untransposed == 0;
  const int64_t stored[] = {sizes.batches, transpose ? sizes.n : sizes.k,
                            transpose ? sizes.k : sizes.n};
  return described_weight(problem, checked_shape(stored, 3, "weight"));
}

void describe_encodings(ScaledMatmul& matmul, const wavefit_problem& problem) {
  if (matmul.ragged != Ragged::kM && matmul.ragged != Ragged::kNone)
    refuse("ragged is ", matmul.ragged == Ragged::kK ? "K" : "N",
           ", but with 8-bit or preshuffled experts it must be M or none");
  const ElementType type = checked_element_type(problem.dtype, "dtype");
  matmul.a_encoding.type = matmul.b_encoding.type = type;
  matmul.b_encoding.preshuffled = problem.preshuffled != 0;
  if (size_of(type) == 1) {
    const bool by_blocks =
        problem.scaling != 0 && checked_scaling(problem.scaling) >= Scaling::kBlock1x128;
    matmul.scale_kind = by_blocks ? ScaleKind::kBlocks : ScaleKind::kPerRow;
    matmul.b_encoding.row_shift = by_blocks ? kScaleBlockShift : 0;
  }
  check_k(matmul);
}

}  // namespace

void check_group_count(int64_t groups) {
  if (groups > kMaxGroups) refuse("there are ", groups, " groups, but the limit is ", kMaxGroups);
}

void check_matmul_sizes(const MatmulSizes& sizes) {
  check_extent("M", sizes.m);
  check_extent("N", sizes.n);
  check_extent("K", sizes.k);
  check_extent("the count of batches", sizes.batches);
  const bool one_result = sizes.ragged == Ragged::kM || sizes.ragged == Ragged::kN;
  const int64_t batches = one_result ? 1 : sizes.batches;
  if (batches > 0 && padded_outputs(sizes) > kMaxOutputs / batches) {
    refuse("the result is ", batches, " x ", sizes.m, " x ", sizes.n,
           ", but the limit is 2^35 elements, with each M and N rounded up to ", kLeastTile);
  }
}

int64_t padded_outputs(const MatmulSizes& sizes) {
  const auto padded = [&](int64_t extent, Ragged axis) {
    return round_up(extent, kLeastTile) + (sizes.ragged == axis ? kLeastTile * sizes.batches : 0);
  };
  return padded(sizes.m, Ragged::kM) * padded(sizes.n, Ragged::kN);
}

void require_k(Shape a, Shape b, const char* b_name) {
  if (b.sizes.last(min(b.sizes.size(), 2))[0] == a.sizes.back()) return;
  refuse(b_name, " has shape ", b, ", but must have K = ", a.sizes.back(),
         " rows, since a has shape ", a);
}

Matmul sized_matmul(const MatmulSizes& sizes, FloatType type) {
  Matmul matmul = {};
  matmul.m = static_cast<int>(sizes.m);
  matmul.n = static_cast<int>(sizes.n);
  matmul.k = static_cast<int>(sizes.k);
  matmul.batches = static_cast<int>(sizes.batches);
  matmul.ragged = sizes.ragged;
  matmul.type = matmul.out_type = type;
  return matmul;
}

FloatType operand_type(int32_t dtype, const char* name) {
  if (dtype == WAVEFIT_BF16 || dtype == WAVEFIT_FP16) return float_type(dtype, name);
  element_bytes(dtype, name);
  fail(WAVEFIT_INVALID_TYPE, name, " is ", dtype_name(dtype), ", but must be bf16 or fp16");
}

FloatType widened_type(int32_t dtype, const char* name) {
  return checked_element_type(dtype, name) == ElementType::kFp16 ? FloatType::kFp16
                                                                 : FloatType::kBf16;
}

int64_t stride_from_end(const CheckedTensor& tensor, int axis) {
  const int index = tensor.view.rank + axis;
  return index < 0 || tensor.view.sizes[index] == 1 || tensor.count == 0
             ? 0
             : tensor.view.strides[index];
}

MatrixStack as_stack(const CheckedTensor& tensor) {
  return {tensor.view.data, stride_from_end(tensor, -3), stride_from_end(tensor, -2),
          stride_from_end(tensor, -1)};
}

Matmul linear_matmul(const CheckedTensor& a, Shape stored, bool transpose) {
  if (stored.sizes.size() != 2) refuse("weight has shape ", stored, ", but must have two axes");
  const int64_t n = stored.sizes[transpose ? 0 : 1];
  const int64_t k = stored.sizes[transpose ? 1 : 0];
  if (a.shape.sizes.empty() || a.shape.sizes.back() != k) {
    refuse("a has shape ", a.shape, ", but its last size must be K = ", k, ", since the weight is ",
           transpose ? "[N, K] = " : "untransposed and [K, N] = ", stored);
  }
  const int64_t m = element_count({a.shape.sizes.first(a.view.rank - 1)});
  const FloatType type = a.float_type();
  check_gemm4_sizes(m, n, k);
  Matmul matmul = sized_matmul({m, n, k}, type);
  matmul.mma_a = as_rows(a);
  return matmul;
}

MatrixStack linear_result(const CheckedTensor& a, int64_t n, const CheckedTensor& out) {
  auto sizes = std::to_array(a.view.sizes);
  sizes[a.view.rank - 1] = n;
  require_shape(out, {{sizes.data(), a.shape.sizes.size()}});
  require_dtype(out, a.view.dtype, " like a");
  const MatrixStack rows = as_rows(out);
  require_distinct_elements(out);
  return rows;
}

void set_bias(Matmul& matmul, const CheckedTensor& bias) {
  if (bias.view.rank != 1 || bias.count != matmul.n)
    refuse("bias has shape ", bias.shape, ", but must be [N] = [", matmul.n, "]");
  matmul.bias = {bias.view.data, 0, 0, stride_from_end(bias, -1)};
  matmul.bias_type = bias.float_type();
}

void require_broadcast(const CheckedTensor& bias, Shape shape) {
  const std::span<const int64_t> own = bias.shape.sizes;
  if (own.size() > shape.sizes.size() ||
      !std::ranges::equal(own, shape.sizes.last(own.size()),
                          [](int64_t size, int64_t full) { return size == full || size == 1; })) {
    refuse(bias.footprint.name, " has shape ", bias.shape, ", but must broadcast to ", shape);
  }
}

MatmulProblem described_problem(const wavefit_problem& problem) {
  const std::string_view name = problem.op;
  const bool grouped = name == "grouped";
  const bool gemm4 = name == "gemm4";
  const bool four_bit = gemm4 || (grouped && problem.four_bit != 0);
  const bool takes_scales = !four_bit && name != "gemm";
  if (problem.rank != 3)
    refuse("shape has ", problem.rank, " sizes, but ", name, " takes M, N and K");
  const std::string_view layout = problem.layout == nullptr || gemm4 ? "nt" : problem.layout;
  if (layout.size() != 2 || layout.find_first_not_of("nt") != std::string_view::npos)
    refuse("layout is '", layout, "', but must be nn, nt, tn or tt");
  const MatmulSizes sizes = {problem.sizes[0], problem.sizes[1], problem.sizes[2],
                             problem.batches == 0 || gemm4 ? 1 : problem.batches,
                             grouped ? ragged_axis(problem.ragged) : Ragged::kNone};
  if (grouped) check_group_count(sizes.batches);
  gemm4 ? check_gemm4_sizes(sizes.m, sizes.n, sizes.k) : check_matmul_sizes(sizes);

  const auto type_of = takes_scales ? widened_type : four_bit ? float_type : operand_type;
  MatmulOperands operands = {sized_matmul(sizes, type_of(problem.dtype, "dtype")), {}};
  ScaledMatmul& matmul = operands.matmul;
  matmul.mma_a = contiguous_stack(sizes.m, sizes.k, layout[0] == 'n');
  matmul.mma_b = contiguous_stack(sizes.n, sizes.k, layout[1] == 't');
  matmul.out = contiguous_stack(sizes.m, sizes.n, true);
  matmul.epilogue.accumulate = problem.accumulate != 0 && !gemm4;
  if (sizes.ragged == Ragged::kM || sizes.ragged == Ragged::kK || gemm4)
    matmul.mma_a.batch_stride = 0;
  if (sizes.ragged == Ragged::kN || sizes.ragged == Ragged::kK) matmul.mma_b.batch_stride = 0;
  if (takes_scales && (problem.preshuffled != 0 || element_bytes(problem.dtype, "dtype") == 1))
    describe_encodings(matmul, problem);
  if (four_bit) operands.take_weight(described_weight(problem, sizes), problem.untransposed == 0);

  const MatmulOp dense = name == "scaled" ? MatmulOp::kScaled : MatmulOp::kGemm;
  const MatmulOp op = gemm4 ? MatmulOp::kGemm4 : grouped ? MatmulOp::kGrouped : dense;
  MatmulProblem described = operands.problem(
      op, gemm4 ? GemmOptions{problem.batch_invariant != 0} : gemm_options(problem));
  described.extra_workgroup = problem.extra_workgroup;
  if (described.format) described.format->nested = problem.nested != 0;
  return described;
}

MatrixStack as_rows(const CheckedTensor& tensor) {
  const Matrix matrix = as_matrix(tensor);
  return {matrix.data, 0, matrix.row_stride, matrix.column_stride};
}

void check_gemm4_sizes(int64_t m, int64_t n, int64_t k) {
  if (m < 0 || m > kMaxGemm4Rows) refuse("M is ", m, ", but must be from 0 to 2^31 - 1");
  if (n < 0 || n > kMaxGemm4Extent) refuse("N is ", n, ", but must be from 0 to 2^26");
  if (k < 0 || k > kMaxGemm4Extent) refuse("K is ", k, ", but must be from 0 to 2^26");
  if (m * n > kMaxGemm4Outputs)
    refuse("M x N is ", m, " x ", n, ", but the limit is 2^35 elements");
}

}  // namespace wavefit
