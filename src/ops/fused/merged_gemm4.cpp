#include "ops/fused/merged_gemm4.h"

#include "ops/matmul/gemm4/launch.h"
#include "ops/matmul/packed/launch.h"
#include "ops/norm/launch.h"
#include "tuning/plan_cache.h"

namespace wavefit {
namespace {

// After swap_ab, a GEMM's m is the weight's N, and its n counts the tokens.
int64_t pitch_of(const Matmul& matmul) { return round_up<int64_t>(matmul.m, 8); }

int64_t gate_and_up_bytes(const MergedGemm4& merged) {
  const Matmul& gate = merged.gemms[0].matmul;
  return merged.gated ? 2 * pitch_of(gate) * gate.n * size_of(gate.type) : 0;
}

// GEMM `index`, as it runs by itself. A query has no workspace, but both halves start on 16 bytes.
MatmulOperands separate(const MergedGemm4& merged, size_t index, void* workspace) {
  MatmulOperands gemm = merged.gemms[index];
  if (merged.gated) {
    char* half = static_cast<char*>(workspace);
    if (half != nullptr) half += index * gate_and_up_bytes(merged) / 2;
    gemm.matmul.out = {half, 0, 1, pitch_of(gemm.matmul)};
  }
  return gemm;
}

MatmulProblem problem_of(const MatmulOperands& gemm) { return gemm.problem(MatmulOp::kGemm4, {}); }

QuantizedWeight weight_of(const MatmulOperands& gemm) {
  return gemm.weight.value_or(QuantizedWeight());
}

template <class BytesOf>
int64_t separate_bytes(const MergedGemm4& merged, Gpu* gpu, const BytesOf& bytes_of) {
  int64_t most = 0;
  for (size_t index = 0; gpu != nullptr && index < merged.gemms.size(); ++index)
    most = max(most, bytes_of(problem_of(separate(merged, index, nullptr)), gpu->arch()));
  Plan plan;
  plan.reserve(gate_and_up_bytes(merged) + most);
  return plan.workspace_bytes();
}

}  // namespace

MergedPlan plan_merged(const MergedGemm4& merged, Gpu* gpu) {
  if (gpu != nullptr) {
    std::vector<MatmulProblem> problems;
    problems.reserve(merged.gemms.size());
    for (const MatmulOperands& gemm : merged.gemms) problems.push_back(problem_of(gemm));
    if (const auto problem = merged_packed_problem(problems, merged.gated, gpu->arch()))
      return {cached_plan<plan_packed>(*problem, gpu->arch())};
    if (const auto problem = merged_problem(problems, merged.gated, gpu->arch()))
      return {SmallMPlan{cached_plan<plan_gemm4>(*problem, gpu->arch()), *problem}};
  }
  return {std::monostate(), gate_and_up_bytes(merged),
          separate_bytes(merged, gpu, [](const MatmulProblem& problem, const Arch& arch) {
            return cached_plan<plan_matmul>(problem, arch).workspace_bytes;
          })};
}

Explanation explain_merged(const MergedPlan& one_launch, const Arch& arch) {
  if (const auto* small = std::get_if<SmallMPlan>(&one_launch.one_launch))
    return explain_gemm4(small->problem, *small, arch);
  return explain_packed(std::get<PackedPlan>(one_launch.one_launch), arch);
}

int64_t workspace_bound(const MergedGemm4& merged, Gpu* gpu) {
  return separate_bytes(merged, gpu, [](const MatmulProblem& problem, const Arch& arch) {
    return workspace_bound(problem, arch);
  });
}

void run_merged(Gpu* gpu, const MergedGemm4& merged, const MergedPlan& plan, void* workspace,
                const Submission& submission) {
  if (const auto* small = std::get_if<SmallMPlan>(&plan.one_launch)) {
    std::vector<Gemm4Operands> gemms;
    gemms.reserve(merged.gemms.size());
    for (const MatmulOperands& gemm : merged.gemms)
      gemms.push_back(gemm4_operands(gemm.matmul, weight_of(gemm).bnb, true));
    return launch_merged(*gpu, small->problem, *small, gemms, submission);
  }
  if (const auto* small = std::get_if<PackedPlan>(&plan.one_launch)) {
    std::vector<PackedOperands> gemms;
    gemms.reserve(merged.gemms.size());
    for (const MatmulOperands& gemm : merged.gemms) gemms.push_back({gemm.matmul, weight_of(gemm)});
    return launch_packed(*gpu, *small, gemms, submission);
  }
  for (size_t index = 0; index < merged.gemms.size(); ++index) {
    const MatmulOperands gemm = separate(merged, index, workspace);
    const MatmulProblem problem = problem_of(gemm);
    run_matmul(gpu, problem,
               gpu == nullptr ? MatmulPlan() : cached_plan<plan_matmul>(problem, gpu->arch()), gemm,
               static_cast<char*>(workspace) + plan.gate_and_up_bytes, submission);
  }
  if (!merged.gated) return;
  const auto rows_of = [](const MatmulOperands& gemm) {
    const MatrixStack& out = gemm.matmul.out;
    return Matrix{out.data, out.column_stride, out.row_stride};
  };
  const Matmul& gate = merged.gemms[0].matmul;
  run_rows(gpu,
           {.op = RowOp::kSwiglu,
            .type = gate.type,
            .x = rows_of(separate(merged, 0, workspace)),
            .factor = rows_of(separate(merged, 1, workspace)),
            .out = rows_of(merged.gemms[0]),
            .scales = nullptr,
            .format = {},
            .eps = 0.0F,
            .rows = gate.n,
            .columns = gate.m},
           {}, submission);
}

}  // namespace wavefit
