#include "ops/matmul/main_loops.h"
#include "ops/matmul/common/launch.h"
#include "ops/matmul/hopper/launch.h"
#include "ops/matmul/hopper/plan.h"
#include "ops/matmul/portable/plan.h"
#include "ops/matmul/portable/scaled_plan.h"

namespace wavefit {

namespace {

void require_own_fp8(const GemmProblem& problem, const Arch& arch) {
  const ElementType type = problem.left.type;
  if (arch.has_fnuz() ? !is_ocp_fp8(type) : !is_fnuz(type)) return;
  fail(WAVEFIT_INVALID_TYPE, "a is ", name_of(type), ", but the FP8 types of ", arch.name, " are ",
       arch.has_fnuz() ? "e4m3fnuz and e5m2fnuz; to_fnuz converts e4m3fn exactly"
                       : "e4m3fn and e5m2");
}

}  // namespace

LoopPlan plan_main_loop(const GemmProblem& problem, const Arch& arch) {
  if (!arch.is_gpu() || problem.rows == 0 || problem.columns == 0 || problem.batches == 0 ||
      problem.type == FloatType::kFp32)
    return {};
  require_own_fp8(problem, arch);
  if (const std::optional<HopperPlan> plan = plan_hopper_gemm(problem, arch))
    return {static_cast<const GemmPlan&>(*plan), plan->shape};
  const auto search = portable_loop_takes(problem) ? plan_portable_gemm : plan_scaled_gemm;
  return {tuned(problem, arch, [&](Chooser& chooser) { return search(problem, arch, chooser); }),
          {}};
}

Explanation explain_main_loop(const GemmProblem& problem, const Arch& arch) {
  const LoopPlan plan = plan_main_loop(problem, arch);
  Explanation text = outline(plan, arch, "gemm");
  if (!plan.has(Role::kMain)) return text;
  const GemmSchedule& schedule = plan.schedule;
  const CallerTile tile =
      caller_tile(problem, plan.swapped, schedule.tile_rows, schedule.tile_columns);
  const bool swapped = tile.swapped != 0;
  text.parameters = {{"tile_m", tile.m},
                     {"tile_n", tile.n},
                     {"swapped", tile.swapped},
                     {"splits", schedule.splits},
                     {"split_tiles", schedule.split_tiles}};
  const GemmProblem seen = plan.swapped ? problem.transposed() : problem;
  if (plan.hopper) {
    explain_hopper_gemm(text, seen, plan, *plan.hopper, arch);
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
               " adds the parts in order"));
  }
  for (const bool left : {true, false}) {
    if (!plan.has(left ? Role::kPrepareA : Role::kPrepareB)) continue;
    text.reasons.push_back(
        concat(left != swapped ? "a" : "b",
               " is strided or not aligned to 16 bytes, so it is copied into the workspace"));
  }
  if (problem.wishes.batch_invariant)
    text.reasons.emplace_back(
        "batch_invariant keeps K in one piece, so that M cannot change a sum's order");
  return text;
}

void launch_main_loop(Gpu& gpu, const GemmProblem& problem, const LoopPlan& plan,
                      const ScaledProduct& product, const Weight4bit* weight, void* workspace,
                      const Submission& submission) {
  const GemmProblem seen = plan.swapped ? problem.transposed() : problem;
  const ScaledProduct ordered = plan.swapped ? product.transposed() : product;
  GemmParams params = {};
  params.product = static_cast<const Product&>(ordered);
  params.left_encoding = ordered.left_encoding;
  params.right_encoding = ordered.right_encoding;
  params.integer_parts =
      problem.left.type == ElementType::kInt8 && problem.scale_kind == ScaleKind::kLines;
  params.schedule = plan.schedule;
  if (plan.has(Role::kFinish))
    params.partial_sums = static_cast<float*>(plan.step(Role::kFinish).memory(workspace));
  if (weight != nullptr) {
    params.weight = *weight;
    params.codebook = codebook(weight->code);
  }
  MatrixStack& left = params.product.left;
  MatrixStack& right = params.product.right;
  for (const Step& step : plan.steps()) {
    if (step.role == Role::kPrepareA) {
      left = repack(gpu, step, seen.left, left, seen.rows, seen.depth, workspace, submission);
    } else if (step.role == Role::kPrepareB) {
      right = repack(gpu, step, seen.right, right, seen.columns, seen.depth, workspace, submission);
    } else if (step.role == Role::kMain && plan.hopper) {
      launch_hopper_gemm(gpu, seen, step.launch, *plan.hopper, params, {}, nullptr, submission);
    } else {
      gpu.launch(step.launch, params, submission);
    }
  }
}

}  // namespace wavefit
