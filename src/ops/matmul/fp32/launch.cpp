#include "ops/matmul/fp32/launch.h"

namespace wavefit {

void launch_fp32_gemm(Gpu& gpu, const Launch& launch, const Fp32Gemm& gemm,
                      const QuantizedWeight& weight, const Submission& submission) {
  if (weight.packed)
    return gpu.launch(launch, Fp32GemmParams<PackedWeight>{gemm, *weight.packed}, submission);
  gpu.launch(launch, Fp32GemmParams<CodedWeight>{gemm, CodedWeight::of(weight.bnb)}, submission);
}

Fp32Gemm prepare_fp32_gemm(Gpu& gpu, const Plan& plan, const Matmul& matmul,
                           const QuantizedWeight& weight, void* workspace,
                           const Submission& submission) {
  Fp32Gemm params = {matmul, matmul.out, nullptr, 0};
  for (const Step& step : plan.steps()) {
    if (step.role == Role::kPrepareA) {
      params.maxima = static_cast<uint32_t*>(step.memory(workspace));
      params.splits = step.launch.grid.x;
      launch_fp32_gemm(gpu, step.launch, params, weight, submission);
    } else if (step.role == Role::kPrepareOut) {
      const int64_t batch_stride =
          matmul.ragged == Ragged::kNone ? int64_t{matmul.m} * matmul.n : 0;
      params.addend = {step.memory(workspace), batch_stride, 1, matmul.m};
      // With no K and no bias, the kernel only copies its addend.
      Fp32Gemm copy = params;
      std::swap(copy.addend, copy.matmul.out);
      copy.matmul.k = 0;
      copy.matmul.bias = {};
      copy.matmul.epilogue = {.accumulate = true};
      launch_fp32_gemm(gpu, step.launch, copy, weight, submission);
    }
  }
  return params;
}

}  // namespace wavefit
