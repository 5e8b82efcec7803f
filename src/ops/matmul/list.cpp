#include "ops/matmul/list.h"

#include <algorithm>
#include <numeric>
#include "ops/matmul/common/launch.h"
#include "ops/matmul/cpu/gemm.h"
#include "ops/matmul/hopper/launch.h"
#include "tuning/plan_cache.h"

namespace wavefit {
namespace {

// Whether an entry agrees with a launch in all that a kernel is chosen for.
bool matches(const ListLaunch& launch, const Matmul& entry, const GemmProblem& problem) {
  const GemmProblem& shared = launch.problem;
  const Matmul& first = launch.entries.front();
  return problem.mma_a == shared.mma_a && problem.mma_b == shared.mma_b &&
         problem.out_is_row_major == shared.out_is_row_major &&
         (problem.k == 0) == (shared.k == 0) && entry.out_type == first.out_type;
}

void summarise(ListLaunch& launch) {
  GemmProblem& problem = launch.problem;
  ListSizes& sizes = problem.list.emplace();
  problem.batches = static_cast<int>(launch.entries.size());
  for (const Matmul& entry : launch.entries) {
    problem.m = max(problem.m, entry.m);
    problem.n = max(problem.n, entry.n);
    problem.k = max(problem.k, entry.k);
    sizes.m_divisor = std::gcd(sizes.m_divisor, entry.m);
    sizes.n_divisor = std::gcd(sizes.n_divisor, entry.n);
    sizes.k_divisor = std::gcd(sizes.k_divisor, entry.k);
    sizes.m += entry.m;
    sizes.n += entry.n;
    sizes.outputs += int64_t{entry.m} * entry.n;
  }
}

}  // namespace

ListPlan plan_gemm_list(std::span<const Matmul> entries, GemmOptions options, const Arch& arch) {
  ListPlan plan;
  std::vector<ListLaunch> shared;
  for (const Matmul& entry : entries) {
    if (entry.m == 0 || entry.n == 0) continue;
    const GemmProblem problem = problem_of(entry, options);
    // An operand that is not aligned may need a copy, which a table has no place for.
    const bool can_share = arch.is_gpu() && problem.mma_a.aligned && problem.mma_b.aligned;
    const auto home = std::ranges::find_if(
        shared, [&](const ListLaunch& launch) { return matches(launch, entry, problem); });
    if (home != shared.end()) {
      home->entries.push_back(entry);
    } else {
      (can_share ? shared : plan.launches).push_back({{entry}, problem, {}});
    }
  }
  std::ranges::move(shared, std::back_inserter(plan.launches));

  int64_t bytes = 0;
  for (ListLaunch& launch : plan.launches) {
    if (launch.entries.size() > 1) summarise(launch);
    launch.plan = cached_plan<plan_main_loop>(launch.problem, arch);
    bytes = max(bytes, launch.table_bytes() + launch.plan.workspace_bytes());
  }
  plan.reserve(bytes);
  return plan;
}

void run_list_launch(Gpu* gpu, const ListLaunch& launch, void* workspace,
                     const Submission& submission) {
  if (gpu == nullptr) return cpu::gemm(launch.entries.front(), nullptr);
  const LoopPlan& plan = launch.plan;
  if (!launch.problem.list) {
    launch_main_loop(*gpu, launch.problem, plan, launch.entries.front(), nullptr, workspace,
                     submission);
    return;
  }
  std::vector<Matmul> table = launch.entries;
  if (plan.swap_ab) {
    for (Matmul& entry : table) entry = entry.transposed();
  }
  upload(*gpu, std::as_bytes(std::span(table)), workspace, submission);

  const GemmProblem seen = plan.swap_ab ? launch.problem.transposed() : launch.problem;
  GemmParams params = {};
  params.matmul = table.front();
  params.matmul.m = seen.m;
  params.matmul.n = seen.n;
  params.matmul.k = seen.k;
  params.matmul.batches = seen.batches;
  params.schedule = plan.schedule;
  params.list = static_cast<const Matmul*>(workspace);
  if (plan.hopper) {
    launch_hopper_gemm(*gpu, seen, plan.main(), *plan.hopper, params, {}, table,
                       static_cast<char*>(workspace) + launch.table_bytes(), submission);
  } else {
    gpu->launch(plan.main(), params, submission);
  }
}

}  // namespace wavefit
