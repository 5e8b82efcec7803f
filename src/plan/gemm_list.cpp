#include "plan/gemm_list.h"

#include <algorithm>
#include <numeric>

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

ListPlan plan_gemm_list(std::span<const Product> entries, GemmWishes wishes, const Arch& arch,
                        GemmPlanner planner) {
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
    launch.plan = planner(launch.problem, arch);
    bytes = greater(bytes, launch.table_bytes() + launch.plan.workspace_bytes);
  }
  if (bytes > 0) plan.reserve_workspace(bytes);
  return plan;
}

}  // namespace wavefit
