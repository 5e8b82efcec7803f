#include "ops/matmul/fp32/launch.h"

namespace wavefit {

Fp32GemmParams prepare_fp32_gemm(Gpu& gpu, const Plan& plan, const Product& product,
                                 const Weight4bit& weight, void* workspace,
                                 const Submission& submission) {
  Fp32GemmParams params = {product, weight, codebook(weight.code), product.out, nullptr, 0};
  for (const Step& step : plan.steps()) {
    if (step.role == Role::kPrepareA) {
      params.maxima = static_cast<uint32_t*>(step.memory(workspace));
      params.parts = step.launch.grid.x;
      gpu.launch(step.launch, params, submission);
    } else if (step.role == Role::kPrepareOut) {
      const int64_t batch_stride =
          product.ragged == Ragged::kNone ? int64_t{product.rows} * product.columns : 0;
      params.addend = {step.memory(workspace), batch_stride, 1, product.rows};
      // With no K and no bias, the kernel only copies its addend.
      Fp32GemmParams copy = params;
      std::swap(copy.addend, copy.product.out);
      copy.product.depth = 0;
      copy.product.bias = {};
      gpu.launch(step.launch, copy, submission);
    }
  }
  return params;
}

}  // namespace wavefit
