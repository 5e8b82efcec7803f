#include "api/streamed_product.h"

#include "api/explain.h"
#include "api/remembered.h"
#include "api/scaled_operands.h"
#include "backends/cpu/cpu.h"
#include "backends/devices.h"

namespace wavefit {

// The copy engine takes strides below 2^40 bytes.
bool has_vector_rows(const Gemm4Operands& operands) {
  const Matrix& a = operands.a;
  const int64_t stride_bytes = a.row_stride * size_of(operands.type);
  return a.column_stride == 1 && a.row_stride >= operands.k && is_aligned(a.data, 16) &&
         stride_bytes % 16 == 0 && stride_bytes < int64_t{1} << 40;
}

StreamedProduct::StreamedProduct(Gpu* gpu, const Gemm4Problem& problem,
                                 const Gemm4Operands& operands, const Gemm4Experts& experts)
    : gpu_(gpu),
      problem_(problem),
      operands_(operands),
      experts_(experts),
      plan_(remembered<plan_gemm4>(problem, arch_of(gpu))) {}

std::optional<StreamedProduct> StreamedProduct::of_experts(Gpu* gpu, const GemmProblem& problem,
                                                           const Product& product,
                                                           const Weight4bit& weight) {
  if (product.accumulate || product.out_type != product.type ||
      !is_aligned(weight.packed, kChunkBytes))
    return {};
  const int64_t token_stride =
      product.columns > 1 ? product.right.row_stride : round_up(product.depth, 8);
  Gemm4Operands operands = {
      .a = {product.right.data, token_stride, product.right.column_stride},
      .weight = weight,
      .bias = {product.bias.data, product.bias.row_stride, product.bias_type},
      .out = {product.out.data, product.out.column_stride, product.out.row_stride},
      .m = product.columns,
      .n = 0,
      .k = product.depth,
      .type = product.type,
      .transpose = true};
  const auto streamed =
      streamed_experts(problem, 1 << weight.block_shift, has_vector_rows(operands), arch_of(gpu));
  if (!streamed) return {};
  operands.n = product.batches * product.rows;
  return StreamedProduct(gpu, *streamed, operands,
                         {product.ends, product.batches, product.rows, product.bias.batch_stride});
}

void StreamedProduct::run(void* workspace, const Submission& submission) const {
  if (logging_plans()) {
    const int64_t sizes[] = {problem_.m, problem_.n, problem_.k};
    const int32_t dtype = problem_.type == FloatType::kFp32 ? int32_t{WAVEFIT_FP32}
                                                            : dtype_of(element_type(problem_.type));
    log_plan(tuning_op(problem_), {sizes}, dtype, arch_of(gpu_),
             explain_gemm4(problem_, arch_of(gpu_)));
  }
  if (gpu_ == nullptr) {
    cpu::gemm(operands_.as_product(), &operands_.weight);
  } else {
    launch_gemm4(*gpu_, plan_, operands_, experts_, problem_.vector_activations, workspace,
                 submission);
  }
}

}  // namespace wavefit
