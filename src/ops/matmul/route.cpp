#include "ops/matmul/route.h"
#include "ops/matmul/cpu/gemm.h"
#include "ops/matmul/fp32/launch.h"
#include "ops/matmul/fp32/plan.h"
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

MatmulPlan plan_route(const MatmulProblem& problem, const Arch& arch) {
  MatmulPlan plan;
  if (const std::optional<Gemm8Plan> small = plan_gemm8(problem, arch)) {
    plan.route = *small;
    return plan;
  }
  if (const std::optional<PackedProblem> small = small_packed_problem(problem, arch)) {
    plan.route = plan_packed(*small, arch);
    return plan;
  }
  if (const std::optional<Gemm4Problem> small = small_m_problem(problem, arch)) {
    plan.workspace_bytes =
        plan.route.emplace<SmallMPlan>(SmallMPlan{*small, plan_gemm4(*small, arch)})
            .plan.workspace_bytes();
    return plan;
  }
  plan.workspace_bytes =
      needs_panels(problem, arch)
          ? plan.route.emplace<PanelPlan>(plan_panels(problem, arch)).workspace_bytes()
          : plan.route.emplace<LoopPlan>(plan_main_loop(problem, arch)).workspace_bytes();
  // The loop that reads a packed weight brings it into fp16's range itself.
  if (problem.packed && problem.type == FloatType::kFp16 && is_for_hopper(problem, arch))
    return plan;
  plan.fp32 = plan_fp32_gemm(problem, arch);
  plan.fp32_offset = append(plan, plan.fp32.workspace_bytes());
  return plan;
}

Explanation explain_route(const MatmulProblem& problem, const MatmulPlan& plan, const Arch& arch) {
  if (const auto* small = std::get_if<SmallMPlan>(&plan.route))
    return explain_gemm4(small->problem, arch);
  if (const auto* small = std::get_if<Gemm8Plan>(&plan.route)) return explain_gemm8(*small, arch);
  if (const auto* small = std::get_if<PackedPlan>(&plan.route)) return explain_packed(*small, arch);
  Explanation text = needs_panels(problem, arch) ? explain_panels(problem, arch)
                                                 : explain_main_loop(problem, arch);
  if (plan.fp32.has(Role::kMain) && problem.type == FloatType::kFp32) {
    text = outline(plan.fp32, arch, "gemm");
    text.reasons = {"the matrix units would round fp32 inputs, so plain multiply-adds take them"};
  } else if (plan.fp32.has(Role::kMain)) {
    text.reasons.emplace_back(
        "a last kernel repeats the GEMM in fp32 if the weight's values do not fit fp16");
  }
  if (problem.op == MatmulOp::kGemm4 && !problem.packed)
    text.reasons.insert(text.reasons.begin(), why_main_loops(problem, arch));
  return text;
}

void launch_route(Gpu& gpu, const MatmulProblem& problem, const MatmulPlan& plan,
                  const ScaledMatmul& matmul, const QuantizedWeight& weight, void* workspace,
                  const Submission& submission) {
  if (const auto* small = std::get_if<SmallMPlan>(&plan.route))
    return launch_gemm4(gpu, small->problem, small->plan, matmul, weight.bnb, workspace,
                        submission);
  if (const auto* small = std::get_if<Gemm8Plan>(&plan.route))
    return launch_gemm8(gpu, *small, matmul, submission);
  if (const auto* small = std::get_if<PackedPlan>(&plan.route)) {
    const PackedOperands only = {matmul, weight.packed.value_or(PackedWeight())};
    return launch_packed(gpu, *small, {&only, 1}, submission);
  }

  std::optional<Fp32Gemm> fp32;
  if (plan.fp32.has(Role::kMain)) {
    fp32 = prepare_fp32_gemm(gpu, plan.fp32, matmul, weight,
                             static_cast<char*>(workspace) + plan.fp32_offset, submission);
  }
  if (const auto* panels = std::get_if<PanelPlan>(&plan.route)) {
    launch_panels(gpu, problem, *panels, matmul, weight, workspace, submission);
  } else {
    launch_main_loop(gpu, problem, std::get<LoopPlan>(plan.route), matmul,
                     problem.is_4_bit() ? &weight : nullptr, workspace, submission);
  }
  if (fp32) launch_fp32_gemm(gpu, plan.fp32.main(), *fp32, weight, submission);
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
          matmul.epilogue.accumulate,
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
