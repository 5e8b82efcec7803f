#include "ops/matmul/fp32/plan.h"

#include <limits>

#include "ops/matmul/fp32/instances.h"

namespace wavefit {
namespace {

constexpr Instance<Fp32Variant> kInstances[] = {WF_FP32_GEMMS(WF_INSTANCE)};
constexpr int64_t kMaxScalesForAll = 8192;  // that every workgroup reads for itself
constexpr int kMaxScaleSplits = 256;
constexpr int kMinKPerSplit = 2 * Fp32Tile::kBlockK;

Launch launch_of(const char* kernel, int64_t grid_x, int batches, const Arch& arch) {
  const int64_t limit = arch.max_workgroups(Fp32Tile::kThreads) / batches;
  return {kernel,
          {static_cast<int>(clamp(grid_x, 1, limit)), batches},
          {Fp32Tile::kThreads},
          Fp32Tile::kSharedBytes};
}

GemmSchedule schedule_of(const GemmProblem& problem, const Fp32Variant& tile) {
  GemmSchedule schedule = whole_tiles(problem, Fp32Tile::kRows, tile.tokens);
  schedule.raster_group = 8;
  return schedule;
}

// In cycles. A workgroup that is alone on its unit waits for each K block's loads.
double cycles_of(const Fp32Variant& tile, int64_t workgroups, int k, const Arch& arch) {
  constexpr double kPerToken = 36;
  constexpr double kLatency = 1000;
  const double block = kPerToken * tile.tokens + (tile.packed ? 900 : 500);  // with decoding
  const int64_t rounds = ceil_div(workgroups, arch.compute_units);
  const auto waves = static_cast<double>(ceil_div(rounds, tile.resident()));
  return (ceil_div(k, Fp32Tile::kBlockK) + 1) *
         max(static_cast<double>(rounds) * block, waves * (block + kLatency));
}

double reduction_cycles(const GemmSchedule& schedule) {
  constexpr double kStart = 3000;
  constexpr double kPerPartial = 0.005;
  const double partials = 1.0 * schedule.split_tiles * schedule.splits * schedule.tile_elements();
  return partials > 0 ? kStart + kPerPartial * partials : 0.0;
}

// For fp32 inputs.
GemmPlan plan_alone(const MatmulProblem& problem, const Arch& arch) {
  const bool ragged = problem.ragged != Ragged::kNone;
  const bool may_split = !ragged && problem.batches == 1 && !problem.options.batch_invariant;
  // A group may well have four times the mean.
  const int mean = ceil_div(problem.n, ragged ? problem.batches : 1);
  const int64_t tokens = min(int64_t{4} * mean, problem.n);
  GemmPlan best;
  double least = std::numeric_limits<double>::infinity();
  for (const auto& [kernel, tile] : kInstances) {
    if (tile.packed != problem.packed.has_value()) continue;
    const GemmSchedule whole = schedule_of(problem, tile);
    const int64_t tiles = int64_t{whole.tiles_m} * ceil_div(mean, tile.tokens) * problem.batches;
    const int64_t max_partials = kMaxPartialBytes / 4 / whole.tile_elements();
    const int64_t max_splits = may_split ? min(max_partials / tiles, problem.k / kMinKPerSplit) : 1;
    for (int splits = 1; splits <= max(max_splits, 1); ++splits) {
      GemmPlan plan;
      plan.schedule = whole;
      split_last_tiles(plan.schedule, whole.whole_tiles, splits, problem.k, Fp32Tile::kBlockK);
      const GemmSchedule& schedule = plan.schedule;
      const double cycles = cycles_of(tile, tiles * schedule.splits, schedule.k_per_split, arch) +
                            reduction_cycles(schedule);
      if (cycles >= least) continue;
      least = cycles;
      const int64_t grid_x = whole.tiles_m * ceil_div(tokens, tile.tokens) * schedule.splits;
      plan.add(Role::kMain, launch_of(kernel, grid_x, problem.batches + (ragged ? 1 : 0), arch));
      add_reduction(plan);
      best = plan;
    }
  }
  return best;
}

}  // namespace

GemmPlan plan_fp32_gemm(const MatmulProblem& problem, const Arch& arch) {
  if (!arch.is_gpu() || problem.m == 0 || problem.n == 0 || problem.batches == 0) return {};
  if (problem.type == FloatType::kFp32) return plan_alone(problem, arch);
  if (!problem.is_4_bit() || problem.type != FloatType::kFp16 || problem.k == 0) return {};

  const Fp32Variant tile = {problem.packed.has_value(), 64};
  GemmPlan plan;
  plan.schedule = schedule_of(problem, tile);
  // It seldom has work to do, so it has few workgroups.
  const int64_t tiles = min(int64_t{plan.schedule.tiles_m} * plan.schedule.tiles_n,
                            arch.compute_units / problem.batches);
  plan.add(Role::kMain, launch_of(kernel_for(kInstances, tile), tiles, problem.batches, arch));
  const WeightFormat format = problem.format.value_or(WeightFormat());
  const int64_t scales =
      int64_t{problem.m} * problem.k / format.group_size / (format.nested ? kNestedBlocks : 1);
  if (!problem.packed && scales > kMaxScalesForAll) {
    const int64_t splits = min(ceil_div(scales, kMaxScalesForAll / 4), kMaxScaleSplits);
    const Launch launch = launch_of("gemm_largest_scales", splits, problem.batches, arch);
    plan.add(Role::kPrepareA, launch, round_up(4 * launch.grid.count(), kWorkspaceAlignment));
  }
  if (problem.accumulate) {
    const int batches = problem.ragged == Ragged::kNone ? problem.batches : 1;
    plan.add(Role::kPrepareOut, plan.main(),
             int64_t{problem.m} * problem.n * batches * size_of(problem.out_type));
  }
  return plan;
}

}  // namespace wavefit
