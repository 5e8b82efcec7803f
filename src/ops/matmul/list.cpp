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
bool can_join(const ListLaunch& launch, const Product& entry, const GemmProblem& problem) {
  const GemmProblem& shared = launch.problem;
  const Product& first = launch.entries.front();
  return problem.left == shared.left && problem.right == shared.right &&
         problem.out_is_row_major == shared.out_is_row_major &&
         (problem.depth == 0) == (shared.depth == 0) && entry.out_type == first.out_type;
}

void summarise(ListLaunch& launch) {
  GemmProblem& problem = launch.problem;
  ListSizes& sizes = problem.list.emplace();
  problem.batches = static_cast<int>(launch.entries.size());
  for (const Product& entry : launch.entries) {
    problem.rows = greater(problem.rows, entry.rows);
    problem.columns = greater(problem.columns, entry.columns);
    problem.depth = greater(problem.depth, entry.depth);
    sizes.row_divisor = std::gcd(sizes.row_divisor, entry.rows);
    sizes.column_divisor = std::gcd(sizes.column_divisor, entry.columns);
    sizes.depth_divisor = std::gcd(sizes.depth_divisor, entry.depth);
    sizes.rows += entry.rows;
    sizes.columns += entry.columns;
    sizes.outputs += int64_t{entry.rows} * entry.columns;
  }
}

}  // namespace

ListPlan plan_gemm_list(std::span<const Product> entries, GemmWishes wishes, const Arch& arch) {
  ListPlan plan;
  std::vector<ListLaunch> shared;
  for (const Product& entry : entries) {
    if (entry.rows == 0 || entry.columns == 0) continue;
    const GemmProblem problem = problem_of(entry, wishes);
    // An operand that is not aligned may need a copy, which a table has no place for.
    const bool can_share = arch.is_gpu() && problem.left.aligned && problem.right.aligned;
    const auto home = std::ranges::find_if(
        shared, [&](const ListLaunch& launch) { return can_join(launch, entry, problem); });
    if (home != shared.end()) {
      home->entries.push_back(entry);
    } else {
      (can_share ? shared : plan.parts).push_back({{entry}, problem, {}});
    }
  }
  std::ranges::move(shared, std::back_inserter(plan.parts));

  int64_t bytes = 0;
  for (ListLaunch& launch : plan.parts) {
    if (launch.entries.size() > 1) summarise(launch);
    launch.plan = remembered<plan_main_loop>(launch.problem, arch);
    bytes = greater(bytes, launch.table_bytes() + launch.plan.workspace_bytes());
  }
  plan.reserve(bytes);
  return plan;
}

void run_list_part(Gpu* gpu, const ListLaunch& launch, void* workspace,
                   const Submission& submission) {
  if (gpu == nullptr) return cpu::gemm(launch.entries.front(), nullptr);
  const LoopPlan& plan = launch.plan;
  if (!launch.problem.list) {
    launch_main_loop(*gpu, launch.problem, plan, launch.entries.front(), nullptr, workspace,
                     submission);
    return;
  }
  std::vector<Product> table = launch.entries;
  if (plan.swapped) {
    for (Product& entry : table) entry = entry.transposed();
  }
  upload(*gpu, std::as_bytes(std::span(table)), workspace, submission);

  const GemmProblem seen = plan.swapped ? launch.problem.transposed() : launch.problem;
  GemmParams params = {};
  params.product = table.front();
  params.product.rows = seen.rows;
  params.product.columns = seen.columns;
  params.product.depth = seen.depth;
  params.product.batches = seen.batches;
  params.schedule = plan.schedule;
  params.list = static_cast<const Product*>(workspace);
  if (plan.hopper) {
    launch_hopper_gemm(*gpu, seen, plan.main(), *plan.hopper, params, table,
                       static_cast<char*>(workspace) + launch.table_bytes(), submission);
  } else {
    gpu->launch(plan.main(), params, submission);
  }
}

}  // namespace wavefit
