#include "ops/quantize/plan8.h"

#include <bit>

#include "core/error.h"
#include "ops/quantize/instances.h"

namespace wavefit {
namespace {

constexpr Instance<FloatType> kInstances[] = {WF_QUANTIZE8(WF_INSTANCE)};
constexpr Instance<FloatType> kStaticInstances[] = {WF_QUANTIZE8_STATIC(WF_INSTANCE)};
constexpr int kSharesPerUnit = 4;
constexpr int kMaxWarpVectors = 64;  // a longer row gets a whole workgroup

RegionGrid regions_of(Quantize8Problem problem, const Arch& arch) {
  RegionGrid grid{};
  grid.region_rows = problem.scaling == Scaling::kBlock128x128 ? kScaleBlock : 1;
  grid.region_columns = kScaleBlock;
  if (problem.scaling == Scaling::kRow) grid.region_columns = problem.columns;
  if (problem.scaling == Scaling::kTensor) {
    problem = {1, 1, problem.matrices * problem.rows * problem.columns, problem.type,
               problem.scaling};
    const int64_t share = ceil_div(max(problem.columns, 1), kSharesPerUnit * arch.compute_units);
    grid.region_columns = round_up(share, RegionGrid::kThreads * RegionGrid::kVector);
  }
  grid.rows = problem.rows;
  grid.columns = problem.columns;
  grid.down = ceil_div(problem.rows, grid.region_rows);
  // An empty row or tensor still has its scale.
  const bool blocks =
      problem.scaling == Scaling::kBlock1x128 || problem.scaling == Scaling::kBlock128x128;
  grid.across =
      problem.columns == 0 ? (blocks ? 0 : 1) : ceil_div(problem.columns, grid.region_columns);
  grid.count = problem.matrices * grid.down * grid.across;

  const int64_t vectors = ceil_div(grid.region_columns, RegionGrid::kVector);
  grid.row_threads = vectors > kMaxWarpVectors
                         ? RegionGrid::kThreads
                         : static_cast<int>(std::bit_ceil(static_cast<uint64_t>(min(vectors, 32))));
  grid.team_threads = grid.region_rows > 1 ? RegionGrid::kThreads : grid.row_threads;
  return grid;
}

}  // namespace

Quantize8Plan plan_quantize8(const Quantize8Problem& problem, const Arch& arch) {
  Quantize8Plan plan;
  plan.grid = regions_of(problem, arch);
  if (!arch.is_gpu() || plan.grid.count == 0) return plan;
  const int64_t workgroups = ceil_div(plan.grid.count, plan.grid.teams());
  const Launch launch = {
      .kernel = kernel_for(problem.is_static ? kStaticInstances : kInstances, problem.type),
      .grid = {static_cast<int>(min(workgroups, arch.max_workgroups(RegionGrid::kThreads)))},
      .threads = {RegionGrid::kThreads},
      .shared_bytes = 4 * RegionGrid::kThreads / 32};
  plan.add(Role::kMain, launch);
  if (problem.scaling == Scaling::kTensor) plan.add(Role::kPrepareA, launch, 4 * plan.grid.count);
  return plan;
}

Explanation explain_quantize8(const Quantize8Problem& problem, const Arch& arch) {
  const Quantize8Plan plan = plan_quantize8(problem, arch);
  Explanation text = outline(plan, arch, "quantize8");
  if (!plan.has(Role::kMain)) return text;
  text.parameters = {{"regions", plan.grid.count}, {"team_threads", plan.grid.team_threads}};
  text.reasons.push_back(
      plan.has(Role::kPrepareA)
          ? "one scale for the tensor takes a pass to measure and a pass to round"
          : concat(plan.grid.team_threads, " threads measure each region, then round it"));
  return text;
}

}  // namespace wavefit
