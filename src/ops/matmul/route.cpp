#include "ops/matmul/route.h"
#include "ops/matmul/cpu/gemm.h"
#include "ops/matmul/fp32/launch.h"
#include "ops/matmul/gemm4/launch.h"
#include "ops/matmul/hopper/plan.h"
#include "ops/matmul/packed/gather.h"
#include "ops/matmul/packed/launch.h"

namespace wavefit {

namespace {

// TMA takes strides below 2^40 bytes.
bool has_vector_rows(const Matmul& matmul) {
  const Matrix a = matmul.activations();
  const int64_t stride_bytes = a.row_stride * size_of(matmul.type);
  return a.column_stride == 1 && a.row_stride >= matmul.k && is_aligned(a.data, 16) &&
         stride_bytes % 16 == 0 && stride_bytes < int64_t{1} << 40;
}

// Gives the offset of `bytes` more of the plan's workspace.
int64_t append(MatmulPlan& plan, int64_t bytes) {
  if (bytes == 0) return 0;
  const int64_t offset = round_up(plan.workspace_bytes, kWorkspaceAlignment);
  plan.workspace_bytes = offset + bytes;
  return offset;
}

// An aligned 4-bit product for which every route has an estimate. Off Hopper the estimates are too
// rough to compare the routes where memory is the limit, so that takes many tokens.
struct Contest {
  const MatmulProblem& problem;

  static bool is_open(const MatmulProblem& problem, const Arch& arch) {
    const int min_portable_tokens = arch.target.has_mma() ? 65 : 129;
    const bool portable = arch.is_gpu() && !arch.has_wgmma && !problem.packed &&
                          problem.n >= min_portable_tokens && !problem.options.always_check;
    return problem.op == MatmulOp::kGemm4 && problem.is_4_bit() && problem.n > 0 &&
           problem.type != FloatType::kFp32 && (portable || is_for_hopper(problem, arch)) &&
           !problem.options.batch_invariant && problem.mma_a.aligned && has_whole_octets(problem) &&
           problem.n <= kMaxExtent;
  }
};

const char* tuning_op(const Contest& contest) { return tuning_op(contest.problem); }

// Stored tables have the small-M kernels' key for the counts of tokens that those usually take.
TuningKey tuning_key(const Contest& contest, const Arch& arch) {
  const MatmulProblem& problem = contest.problem;
  if (const auto small = small_packed_problem(problem, arch)) return tuning_key(*small, arch);
  if (const auto small = small_m_problem(problem, arch)) return tuning_key(*small, arch);
  return tuning_key(problem, arch);
}

struct Winner {
  Route route;
  const TuningRow* tuned_by = nullptr;
};

Winner search_routes(const MatmulProblem& problem, const Arch& arch, Chooser& chooser) {
  // Beyond these counts of tokens a route has no chance, and is not worth the time to plan.
  constexpr int kMaxForSmallM = 256;
  constexpr int kMaxForSmallPacked = 128;
  constexpr int kMinForPanels = 64;
  Winner winner;
  const auto enter = [&](const auto& plan) {
    if (plan.has(Role::kMain)) winner.route = plan;
  };
  if (problem.transpose && problem.packed && problem.n <= kMaxForSmallPacked)
    enter(search_packed(packed_problem(problem), arch, chooser));
  if (problem.transpose && !problem.packed && arch.target.has_mma() &&
      problem.n <= (arch.has_wgmma ? 1 : 2) * kMaxForSmallM) {
    const Gemm4Problem small = gemm4_problem(problem);
    enter(SmallMPlan{search_gemm4(small, arch, chooser), small});
  }
  if (!arch.has_wgmma) {
    enter(search_portable_loop(problem, arch, chooser));
    enter(search_portable_panels(problem, arch, chooser));
    return winner;
  }
  enter(search_hopper_loops(problem, arch, chooser));
  if (problem.n >= kMinForPanels) enter(search_panels(problem, arch, chooser));
  return winner;
}

Route choose_route(const MatmulProblem& problem, const Arch& arch) {
  if (const std::optional<Gemm8Plan> small = plan_gemm8(problem, arch)) return *small;
  if (Contest::is_open(problem, arch)) {
    Winner winner = tuned(Contest{problem}, arch,
                          [&](Chooser& chooser) { return search_routes(problem, arch, chooser); });
    std::visit([&](Plan& plan) { plan.tuned_by = winner.tuned_by; }, winner.route);
    return winner.route;
  }
  if (const auto small = small_packed_problem(problem, arch)) return plan_packed(*small, arch);
  if (const auto small = small_m_problem(problem, arch))
    return SmallMPlan{plan_gemm4(*small, arch), *small};
  if (needs_panels(problem, arch)) return plan_panels(problem, arch);
  return plan_main_loop(problem, arch);
}

RangeCheck range_check_of(const Route& route, const MatmulProblem& problem, const Arch& arch) {
  const auto* panels = std::get_if<PanelPlan>(&route);
  if (panels == nullptr && !std::holds_alternative<LoopPlan>(route)) return RangeCheck::kNone;
  if (problem.type != FloatType::kFp16 || !problem.is_4_bit()) return RangeCheck::kNone;
  if ((panels != nullptr && panels->panel_bytes > 0) || !is_for_hopper(problem, arch))
    return RangeCheck::kRepeat;
  if (problem.packed) return RangeCheck::kNone;  // it knows its largest scale
  const bool is_plain = problem.mma_a.aligned && !problem.mma_b.mn_major() &&
                        problem.batches == 1 && !problem.is_grouped();
  return is_plain ? RangeCheck::kInLoop : RangeCheck::kRepeat;
}

MatmulPlan plan_route(const MatmulProblem& problem, const Arch& arch) {
  MatmulPlan plan;
  plan.route = choose_route(problem, arch);
  plan.workspace_bytes =
      std::visit([](const Plan& own) { return own.workspace_bytes(); }, plan.route);
  plan.range_check = range_check_of(plan.route, problem, arch);
  if (problem.type == FloatType::kFp32 && std::holds_alternative<LoopPlan>(plan.route))
    plan.fp32 = plan_fp32_gemm(problem, arch);
  if (plan.range_check != RangeCheck::kNone)
    plan.fp32 = plan_range_check(problem, plan.range_check, arch);
  plan.fp32_offset = append(plan, plan.fp32.workspace_bytes());
  return plan;
}

Explanation explain_route(const MatmulProblem& problem, const MatmulPlan& plan, const Arch& arch) {
  if (const auto* small = std::get_if<SmallMPlan>(&plan.route))
    return explain_gemm4(small->problem, *small, arch);
  if (const auto* small = std::get_if<Gemm8Plan>(&plan.route)) return explain_gemm8(*small, arch);
  if (const auto* small = std::get_if<PackedPlan>(&plan.route)) return explain_packed(*small, arch);
  const auto* panels = std::get_if<PanelPlan>(&plan.route);
  Explanation text = panels != nullptr
                         ? explain_panels(problem, *panels, arch)
                         : explain_main_loop(problem, std::get<LoopPlan>(plan.route), arch);
  if (plan.fp32.has(Role::kMain) && problem.type == FloatType::kFp32) {
    text = outline(plan.fp32, arch, "gemm");
    text.parameters = {{"tile_m", plan.fp32.schedule.tile_n},
                       {"tile_n", plan.fp32.schedule.tile_m},
                       {"splits", plan.fp32.schedule.splits},
                       {"split_tiles", plan.fp32.schedule.split_tiles}};
    text.reasons = {"the matrix units would round fp32 inputs, so plain multiply-adds take them"};
  } else if (plan.fp32.has(Role::kMain)) {
    text.reasons.emplace_back(
        "a last kernel repeats the GEMM in fp32 if the weight's values do not fit fp16");
  }
  if (Contest::is_open(problem, arch)) {
    text.reasons.insert(text.reasons.begin(),
                        "the kernels that can take this weight were compared by their estimates");
  } else if (problem.op == MatmulOp::kGemm4 && !problem.packed) {
    text.reasons.insert(text.reasons.begin(), why_main_loops(problem, arch));
  }
  return text;
}

void launch_route(Gpu& gpu, const MatmulProblem& problem, const MatmulPlan& plan,
                  const ScaledMatmul& matmul, const QuantizedWeight& weight, void* workspace,
                  const Submission& submission) {
  if (const auto* small = std::get_if<SmallMPlan>(&plan.route))
    return launch_gemm4(gpu, small->problem, *small, matmul, weight.bnb, workspace, submission);
  if (const auto* small = std::get_if<Gemm8Plan>(&plan.route))
    return launch_gemm8(gpu, *small, matmul, submission);
  if (const auto* small = std::get_if<PackedPlan>(&plan.route)) {
    const PackedOperands only = {matmul, weight};
    return launch_packed(gpu, *small, {&only, 1}, submission);
  }

  const Fp32Gemm fp32 = prepare_fp32_gemm(
      gpu, plan.fp32, matmul, weight, static_cast<char*>(workspace) + plan.fp32_offset, submission);
  const LoopWeight decoded = {weight, plan.range_check == RangeCheck::kInLoop
                                          ? maxima_of(fp32, weight.bnb)
                                          : ScaleMaxima()};
  if (const auto* panels = std::get_if<PanelPlan>(&plan.route)) {
    launch_panels(gpu, problem, *panels, matmul, decoded, workspace, submission);
  } else {
    launch_main_loop(gpu, problem, std::get<LoopPlan>(plan.route), matmul,
                     problem.is_4_bit() ? &decoded : nullptr, workspace, submission);
  }
  if (plan.fp32.has(Role::kMain)) launch_fp32_gemm(gpu, plan.fp32, fp32, weight, submission);
}

}  // namespace

void MatmulOperands::take_weight(const QuantizedWeight& stored, bool transposed) {
  matmul.mma_b = stored.stack(matmul.n, matmul.k, transposed);
  matmul = matmul.transposed();
  weight = stored;
  transpose = transposed;
}

MatmulProblem MatmulOperands::problem(MatmulOp op, GemmOptions options) const {
  if (!weight) return {problem_of(matmul, options), op};
  return {problem_of(matmul, options, &*weight),
          op,
          matmul.out_type,
          weight->packed && weight->packed->format.has_order && matmul.bias.data != nullptr,
          transpose,
          is_aligned(weight->bnb.packed, kChunkBytes),
          has_vector_rows(matmul)};
}

MatmulPlan plan_matmul(const MatmulProblem& problem, const Arch& arch) {
  const Plan gather = plan_gather(problem, arch);
  MatmulPlan plan = plan_route(gathered_problem(problem, gather), arch);
  plan.gather = gather;
  plan.gather_offset = append(plan, gather.workspace_bytes());
  return plan;
}

Explanation explain_matmul(const MatmulProblem& problem, const Arch& arch) {
  const MatmulPlan plan = plan_matmul(problem, arch);
  Explanation text = explain_route(gathered_problem(problem, plan.gather), plan, arch);
  text.workspace_bytes = plan.workspace_bytes;
  explain_gather(text, problem, plan.gather);
  return text;
}

// Partials and panels keep to a fixed limit at any M. All else grows with M, but A may need its
// copy only at some M.
int64_t workspace_bound(const MatmulProblem& problem, const Arch& arch) {
  const MatmulPlan plan = plan_matmul(problem, arch);
  int64_t copies = 0;
  const auto add_copy = [&](OperandForm form, int rows, bool is_a) {
    if (form.aligned && (form.major == Major::kK || !is_a)) return;
    form.major = Major::kK;
    const int64_t k_major = copy_bytes(form, rows, problem.k);
    form.major = Major::kMN;
    copies += max(k_major, copy_bytes(form, rows, problem.k));
  };
  if (!problem.is_4_bit()) add_copy(problem.mma_a, problem.m, true);
  add_copy(problem.mma_b, problem.n, problem.is_4_bit());
  return max(plan.workspace_bytes,
             kPanelWorkspaceBytes + copies + plan.fp32.workspace_bytes() + gather_bound(problem));
}

void run_matmul(Gpu* gpu, const MatmulProblem& problem, const MatmulPlan& plan,
                const MatmulOperands& operands, void* workspace, const Submission& submission) {
  const QuantizedWeight weight = operands.weight.value_or(QuantizedWeight());
  if (gpu == nullptr) return cpu::gemm(operands.matmul, problem.is_4_bit() ? &weight : nullptr);
  if (plan.gather.steps().empty() || !weight.packed)
    return launch_route(*gpu, problem, plan, operands.matmul, weight, workspace, submission);
  const Gather gather(plan.gather, problem, operands.matmul, *weight.packed,
                      static_cast<char*>(workspace) + plan.gather_offset);
  gather.launch(*gpu, Role::kPrepareB, submission);
  launch_route(*gpu, gathered_problem(problem, plan.gather), plan, gather.matmul(), weight,
               workspace, submission);
  gather.launch(*gpu, Role::kFinish, submission);
}

}  // namespace wavefit
