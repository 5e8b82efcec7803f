#include "ops/matmul/fp32/launch.h"

namespace wavefit {
namespace {

void launch_step(Gpu& gpu, const Launch& launch, const Fp32Gemm& gemm,
                 const QuantizedWeight& weight, const Submission& submission) {
  if (weight.packed)
    return gpu.launch(launch, Fp32GemmParams<PackedWeight>{gemm, *weight.packed}, submission);
  gpu.launch(launch, Fp32GemmParams<CodedWeight>{gemm, CodedWeight::of(weight.bnb)}, submission);
}

}  // namespace

Fp32Gemm prepare_fp32_gemm(Gpu& gpu, const GemmPlan& plan, const Matmul& matmul,
                           const QuantizedWeight& weight, void* workspace,
                           const Submission& submission) {
  Fp32Gemm params = {matmul, plan.schedule, nullptr, matmul.out, nullptr, 0};
  for (const Step& step : plan.steps()) {
    if (step.role == Role::kPrepareA) {
      params.maxima = static_cast<uint32_t*>(step.memory(workspace));
      params.scale_splits = step.launch.grid.x;
      launch_step(gpu, step.launch, params, weight, submission);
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
      launch_step(gpu, step.launch, copy, weight, submission);
    } else if (step.role == Role::kFinish) {
      params.partials = static_cast<float*>(step.memory(workspace));
    }
  }
  return params;
}

ScaleMaxima maxima_of(const Fp32Gemm& gemm, const Weight4bit& weight) {
  if (gemm.scale_splits > 0)
    return {reinterpret_cast<const float*>(gemm.maxima), gemm.scale_splits};
  if (!weight.nested())
    return {static_cast<const float*>(weight.absmax), static_cast<int>(weight.blocks())};
  return {weight.nested_absmax, static_cast<int>(ceil_div(weight.blocks(), kNestedBlocks))};
}

void launch_fp32_gemm(Gpu& gpu, const GemmPlan& plan, const Fp32Gemm& gemm,
                      const QuantizedWeight& weight, const Submission& submission) {
  launch_step(gpu, plan.main(), gemm, weight, submission);
  if (!plan.has(Role::kFinish)) return;
  GemmParams reduction = {};
  reduction.matmul = gemm.matmul;
  reduction.schedule = gemm.schedule;
  reduction.partials = gemm.partials;
  gpu.launch(plan.step(Role::kFinish).launch, reduction, submission);
}

}  // namespace wavefit
