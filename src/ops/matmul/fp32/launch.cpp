#include "ops/matmul/fp32/launch.h"

namespace wavefit {

Fp32GemmParams prepare_fp32_gemm(Gpu& gpu, const Plan& plan, const Matmul& matmul,
                                 const Weight4bit& weight, void* workspace,
                                 const Submission& submission) {
  Fp32GemmParams params = {matmul, weight, codebook(weight.code), matmul.out, nullptr, 0};
  for (const Step& step : plan.steps()) {
    if (step.role == Role::kPrepareA) {
      params.maxima = static_cast<uint32_t*>(step.memory(workspace));
      params.splits = step.launch.grid.x;
      gpu.launch(step.launch, params, submission);
    } else if (step.role == Role::kPrepareOut) {
      const int64_t batch_stride =
          matmul.ragged == Ragged::kNone ? int64_t{matmul.m} * matmul.n : 0;
      params.addend = {step.memory(workspace), batch_stride, 1, matmul.m};
      // With no K and no bias, the kernel only copies its addend.
      Fp32GemmParams copy = params;
      std::swap(copy.addend, copy.matmul.out);
      copy.matmul.k = 0;
      copy.matmul.bias = {};
      copy.matmul.epilogue = {.accumulate = true};
      gpu.launch(step.launch, copy, submission);
    }
  }
  return params;
}

}  // namespace wavefit
