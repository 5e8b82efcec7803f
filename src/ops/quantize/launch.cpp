#include "ops/quantize/launch.h"

namespace wavefit {

void quantize4(Gpu* gpu, const Plan& plan, const Codec4Operands& operands, void* workspace,
               const Submission& submission) {
  if (gpu == nullptr) return cpu::quantize4(operands, static_cast<float*>(workspace));
  const Weight4bit& weight = operands.weight;
  ExactScales exact = {static_cast<float*>(weight.absmax), nullptr, 0};
  if (weight.nested()) {
    exact = {static_cast<float*>(plan.step(Role::kFinish).memory(workspace)),
             static_cast<ScaleSum*>(plan.step(Role::kMain).memory(workspace)), plan.main().grid.x};
  }
  gpu->launch(plan.main(), Quantize4Params{operands, exact, rounding_table(weight.code)},
              submission);
  if (!weight.nested()) return;
  gpu->launch(plan.step(Role::kFinish).launch,
              NestScalesParams{weight, exact, standard_nested_code()}, submission);
}

void dequantize4(Gpu* gpu, const Plan& plan, const Codec4Operands& operands,
                 const Submission& submission) {
  if (gpu == nullptr) return cpu::dequantize4(operands);
  for (const Step& step : plan.steps())
    gpu->launch(step.launch, Dequantize4Params{operands, codebook(operands.weight.code)},
                submission);
}

void quantize8(Gpu* gpu, const Quantize8Plan& plan, const Quantize8Operands& operands,
               void* workspace, const Submission& submission) {
  if (gpu == nullptr) return cpu::quantize8(operands, plan.grid);
  Quantize8Params params = {operands.a.bytes,
                            operands.out,
                            operands.scales,
                            static_cast<uint32_t*>(workspace),
                            plan.grid,
                            format_of(operands.a.target),
                            Quantize8Pass::kBoth,
                            0,
                            operands.static_scales};
  for (const Step& step : plan.steps()) {
    if (plan.has(Role::kPrepareA))
      params.pass = step.role == Role::kMain ? Quantize8Pass::kRound : Quantize8Pass::kMeasure;
    launch_slices(
        *gpu, step.launch, ceil_div(plan.grid.count, plan.grid.teams()), params, submission,
        [](Quantize8Params& own, int64_t first) { own.first_region = first * own.grid.teams(); });
  }
}

}  // namespace wavefit
