#include "ops/matmul/packed/gather.h"

#include <utility>

#include "ops/common/striding.h"

namespace wavefit {
namespace {

bool has_order(const MatmulProblem& problem) { return problem.packed && problem.packed->has_order; }

// What lies in the workspace: the activations, or else the result.
struct Copy {
  int batches;
  int columns;
  int pitch;
  FloatType type;

  explicit Copy(const MatmulProblem& problem)
      : batches(problem.ragged == Ragged::kNone ? problem.batches : 1),
        columns(problem.transpose ? problem.k : problem.m),
        pitch(round_up(columns, packed::kOctet)),
        type(problem.transpose ? problem.type : problem.out_type) {
    // A result is rounded only once.
    if (!problem.transpose && (problem.has_bias || problem.accumulate)) type = FloatType::kFp32;
  }

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return tokens * batches * pitch * size_of(type);
  }
};

}  // namespace

Plan plan_gather(const MatmulProblem& problem, const Arch& arch) {
  const bool aligns = has_small_m(problem, arch) && !has_whole_octets(problem);
  if (!arch.is_gpu() || problem.n == 0 || !(has_order(problem) || aligns)) return {};
  const Copy copy(problem);
  const int grid_x = ceil_div(copy.pitch, kFloat4Size * kStridingThreads);
  const Extent grid =
      striding_grid(grid_x, int64_t{problem.n} * copy.batches, kStridingThreads, arch);
  Plan plan;
  plan.add(problem.transpose ? Role::kPrepareB : Role::kFinish,
           {"gemm_gather_columns", grid, {kStridingThreads}}, copy.bytes(problem.n));
  return plan;
}

int64_t gather_bound(const MatmulProblem& problem) {
  const bool gathers = has_order(problem) || (problem.packed && !has_whole_octets(problem));
  return gathers ? Copy(problem).bytes(problem.n) + 2 * int64_t{kWorkspaceAlignment} : 0;
}

MatmulProblem gathered_problem(const MatmulProblem& problem, const Plan& plan) {
  MatmulProblem left = problem;
  const Copy copy(problem);
  if (plan.has(Role::kPrepareB)) {
    left.mma_b = {Major::kK, true, copy.batches, problem.mma_b.type};
    left.vector_activations = true;
  } else if (plan.has(Role::kFinish)) {
    left.out_type = copy.type;
    left.out_is_row_major = problem.m == 1 && problem.n > 1;
    left.accumulate = left.has_bias = false;
  }
  return left;
}

void explain_gather(Explanation& text, const MatmulProblem& problem, const Plan& plan) {
  if (plan.has(Role::kFinish)) {
    text.reasons.emplace_back("a last kernel gathers the result's columns out of the act-order");
  } else if (plan.has(Role::kPrepareB)) {
    text.reasons.emplace_back(has_order(problem)
                                  ? "a first kernel gathers the columns of a into the act-order"
                                  : "a first kernel copies a to rows of whole, aligned vectors");
  }
}

Gather::Gather(const Plan& plan, const MatmulProblem& problem, const Matmul& matmul,
               const PackedWeight& weight, void* workspace)
    : plan_(plan), matmul_(matmul), params_() {
  const Copy copy(problem);
  const MatrixStack own = {workspace, copy.batches > 1 ? int64_t{matmul.n} * copy.pitch : 0,
                           copy.pitch, 1};
  params_.ends = matmul.ragged == Ragged::kNone ? nullptr : matmul.ends;
  params_.groups = matmul.batches;
  params_.batches = copy.batches;
  params_.tokens = matmul.n;
  params_.columns = copy.columns;
  params_.from_type = copy.type;
  if (problem.transpose) {
    params_.from = std::exchange(matmul_.mma_b, own);
    params_.to = own;
    params_.order = has_order(problem) ? weight.order(0) : nullptr;
    params_.padded_columns = copy.pitch;
    params_.to_type = copy.type;
  } else {
    params_.from = own;
    params_.to = std::exchange(matmul_.out, own.transposed()).transposed();
    params_.bias = std::exchange(matmul_.bias, {}).transposed();
    params_.order = weight.inverse_order(0);
    params_.padded_columns = copy.columns;
    params_.to_type = std::exchange(matmul_.out_type, copy.type);
    params_.bias_type = matmul.bias_type;
    params_.epilogue = std::exchange(matmul_.epilogue, {});
  }
}

void Gather::launch(Gpu& gpu, Role role, const Submission& submission) const {
  if (plan_.has(role)) gpu.launch(plan_.step(role).launch, params_, submission);
}

}  // namespace wavefit
