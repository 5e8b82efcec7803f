#include "ops/matmul/hopper/small/launch.h"

#include "ops/matmul/common/rounded_codebook.h"
#include "ops/matmul/hopper/plan.h"
#include "ops/matmul/hopper/small/params.h"
#include "ops/matmul/hopper/tensor_maps.h"

namespace wavefit {
namespace {

// Whether the output is 16-bit in aligned rows of whole vectors, and any bias is a vector.
bool has_vector_output(const Matmul& matmul) {
  const MatrixStack out = matmul.out_is_row_major() ? matmul.out : matmul.out.transposed();
  const int rows = matmul.out_is_row_major() ? matmul.m : matmul.n;
  const int64_t strides =
      (rows > 1 ? out.row_stride : 0) | (matmul.batches > 1 ? out.batch_stride : 0);
  return matmul.out_type != FloatType::kFp32 && out.column_stride == 1 && strides % 8 == 0 &&
         is_aligned(out.data, 16) &&
         (matmul.bias.data == nullptr || matmul.bias.row_stride == 0 ||
          matmul.bias.column_stride == 0);
}

SmallDecodingParams with_weight(Gpu& gpu, const SmallParams& small, const GemmProblem& problem,
                                const LoopWeight& weight) {
  SmallDecodingParams params = {small, 1.0F, weight.maxima, weight.packed.has_value(), {}, {}, {}};
  const CodeStages& codes = small.shape.codes;
  const int rows = small.shape.mma_a.box_rows;
  if (!weight.packed) {
    params.scale_factor = stretch_codebook(params);
    params.a_map = gpu.map_tensor(
        code_boxes(weight.bnb, problem.mma_a, {rows, codes.code_bytes / rows}, small.matmul));
    return params;
  }
  const int strips = rows / packed::kStripRows;
  params.decoding = packed_stage(problem, weight.packed->format);
  params.packed = *weight.packed;
  params.a_map = gpu.map_tensor(
      packed_cell_boxes(params.packed, strips, codes.code_bytes / strips / packed::kCellBytes));
  params.record_map = gpu.map_tensor(record_boxes(params.packed, strips, codes.record_bytes));
  return params;
}

}  // namespace

void launch_hopper_small(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                         const SmallShape& shape, const GemmParams& params,
                         const LoopWeight* weight, const Submission& submission) {
  const Matmul& matmul = params.matmul;
  const auto map = [&](const MatrixStack& operand, const OperandForm& form, int rows,
                       const SmallOperand& box) {
    return gpu.map_tensor(
        operand_boxes(operand, form, rows, {box.box_rows, box.row_bytes}, matmul));
  };
  SmallParams small = {params,
                       shape,
                       has_vector_output(matmul),
                       {},
                       map(matmul.mma_b, problem.mma_b, matmul.n, shape.mma_b)};
  if (weight != nullptr)
    return gpu.launch(launch, with_weight(gpu, small, problem, *weight), submission);
  small.a_map = map(matmul.mma_a, problem.mma_a, matmul.m, shape.mma_a);
  gpu.launch(launch, small, submission);
}

}  // namespace wavefit
