#include "ops/matmul/main_loops.h"
#include "ops/matmul/common/launch.h"
#include "ops/matmul/hopper/cost.h"
#include "ops/matmul/hopper/launch.h"
#include "ops/matmul/hopper/small/cost.h"
#include "ops/matmul/hopper/small/launch.h"
#include "ops/matmul/portable/plan.h"
#include "ops/matmul/portable/scaled_plan.h"

namespace wavefit {

namespace {

void require_own_fp8(const GemmProblem& problem, const Arch& arch) {
  const ElementType type = problem.mma_a.type;
  if (arch.target.has_fnuz ? !is_ocp_fp8(type) : !is_fnuz(type)) return;
  fail(WAVEFIT_INVALID_TYPE, "a is ", name_of(type), ", but the FP8 types of ", arch.name, " are ",
       arch.target.has_fnuz ? "e4m3fnuz and e5m2fnuz; to_fnuz converts e4m3fn exactly"
                            : "e4m3fn and e5m2");
}

}  // namespace

LoopPlan search_hopper_loops(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  const HopperPlan persistent = search_hopper_gemm(problem, arch, chooser);
  const SmallPlan small = search_hopper_small(problem, arch, chooser);
  if (small.has(Role::kMain)) return {static_cast<const GemmPlan&>(small), {}, small.shape};
  return {static_cast<const GemmPlan&>(persistent), persistent.shape, {}};
}

LoopPlan search_portable_loop(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  return {plan_portable_gemm(problem, arch, chooser), {}, {}};
}

double hopper_loop_microseconds(const GemmProblem& problem, const LoopPlan& plan,
                                const Arch& arch) {
  const GemmProblem seen = plan.swap_ab ? problem.transposed() : problem;
  const GemmPlan& steps = plan;
  return plan.small ? small_microseconds(seen, {steps, *plan.small}, arch)
                    : hopper_microseconds(seen, {steps, plan.hopper.value_or(HopperShape())}, arch);
}

LoopPlan plan_main_loop(const GemmProblem& problem, const Arch& arch) {
  if (!arch.is_gpu() || problem.m == 0 || problem.n == 0 || problem.batches == 0 ||
      problem.type == FloatType::kFp32)
    return {};
  require_own_fp8(problem, arch);
  if (is_for_hopper(problem, arch)) {
    const LoopPlan plan = tuned(problem, arch, [&](Chooser& chooser) {
      return search_hopper_loops(problem, arch, chooser);
    });
    if (plan.has(Role::kMain)) return plan;
  }
  const auto search = portable_loop_takes(problem) ? plan_portable_gemm : plan_scaled_gemm;
  const GemmPlan plan =
      tuned(problem, arch, [&](Chooser& chooser) { return search(problem, arch, chooser); });
  if (!plan.has(Role::kMain))
    fail(WAVEFIT_UNAVAILABLE, "no GEMM kernel fits ", arch.shared_bytes, " bytes of shared memory");
  return {plan, {}, {}};
}

Explanation explain_main_loop(const GemmProblem& problem, const LoopPlan& plan, const Arch& arch) {
  Explanation text = outline(plan, arch, "gemm");
  if (!plan.has(Role::kMain)) return text;
  const GemmSchedule& schedule = plan.schedule;
  const CallerTile tile = caller_tile(problem, plan.swap_ab, schedule.tile_m, schedule.tile_n);
  const bool swap_ab = tile.swap_ab != 0;
  text.parameters = {{"tile_m", tile.m},
                     {"tile_n", tile.n},
                     {"swapped", tile.swap_ab},
                     {"splits", schedule.splits},
                     {"split_tiles", schedule.split_tiles}};
  const GemmProblem seen = plan.swap_ab ? problem.transposed() : problem;
  if (plan.hopper) {
    explain_hopper_gemm(text, seen, plan, *plan.hopper, arch);
  } else if (plan.small) {
    explain_hopper_small(text, seen, plan, *plan.small);
  } else if (!portable_loop_takes(problem)) {
    explain_scaled_gemm(text, seen, plan, arch);
  } else {
    explain_portable_gemm(text, seen, plan, arch);
  }
  if (schedule.splits > 1) {
    text.reasons.push_back(
        concat(schedule.whole_tiles > 0 ? "the last wave's " : "the ", schedule.split_tiles,
               " tiles would leave much of the card idle, so their K is split ", schedule.splits,
               " ways and ", plan.has(Role::kFinish) ? "a second kernel" : "a cluster",
               " reduces the partials in order"));
  }
  for (const bool mma_a : {true, false}) {
    if (!plan.has(mma_a ? Role::kPrepareA : Role::kPrepareB)) continue;
    text.reasons.push_back(
        concat(mma_a != swap_ab ? "a" : "b",
               " is strided or not aligned to 16 bytes, so it is copied into the workspace"));
  }
  if (problem.options.batch_invariant)
    text.reasons.emplace_back(
        "batch_invariant rules out split-K, so that M cannot change the accumulation order");
  return text;
}

void launch_main_loop(Gpu& gpu, const GemmProblem& problem, const LoopPlan& plan,
                      const ScaledMatmul& matmul, const LoopWeight* weight, void* workspace,
                      const Submission& submission) {
  const GemmProblem seen = plan.swap_ab ? problem.transposed() : problem;
  const ScaledMatmul ordered = plan.swap_ab ? matmul.transposed() : matmul;
  GemmParams params = {};
  params.matmul = static_cast<const Matmul&>(ordered);
  params.a_encoding = ordered.a_encoding;
  params.b_encoding = ordered.b_encoding;
  params.integer_partials =
      problem.mma_a.type == ElementType::kInt8 && problem.scale_kind == ScaleKind::kPerRow;
  params.schedule = plan.schedule;
  if (plan.has(Role::kFinish))
    params.partials = static_cast<float*>(plan.step(Role::kFinish).memory(workspace));
  if (weight != nullptr) {
    params.weight = weight->bnb;
    params.codebook = codebook(weight->bnb.code);
  }
  MatrixStack& mma_a = params.matmul.mma_a;
  MatrixStack& mma_b = params.matmul.mma_b;
  for (const Step& step : plan.steps()) {
    if (step.role == Role::kPrepareA) {
      mma_a = repack(gpu, step, plan.a_form, mma_a, seen.m, seen.k, workspace, submission);
    } else if (step.role == Role::kPrepareB) {
      mma_b = repack(gpu, step, plan.b_form, mma_b, seen.n, seen.k, workspace, submission);
    } else if (step.role == Role::kMain && plan.hopper && weight != nullptr && weight->packed) {
      launch_hopper_packed(gpu, seen, step.launch, *plan.hopper, params, *weight->packed, workspace,
                           submission);
    } else if (step.role == Role::kMain && plan.hopper) {
      launch_hopper_gemm(gpu, seen, step.launch, *plan.hopper, params,
                         weight != nullptr ? weight->maxima : ScaleMaxima(), {}, workspace,
                         submission);
    } else if (step.role == Role::kMain && plan.small) {
      launch_hopper_small(gpu, seen, step.launch, *plan.small, params, weight, submission);
    } else {
      gpu.launch(step.launch, params, submission);
    }
  }
}

}  // namespace wavefit
