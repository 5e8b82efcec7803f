#include "ops/matmul/fp32/plan.h"

#include "ops/matmul/fp32/cost.h"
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

bool is_idle(const GemmProblem& problem, const Arch& arch) {
  return !arch.is_gpu() || problem.m == 0 || problem.n == 0 || problem.batches == 0;
}

GemmSchedule schedule_of(const GemmProblem& problem, const Fp32Variant& tile) {
  GemmSchedule schedule = whole_tiles(problem, Fp32Tile::kRows, tile.tokens);
  schedule.raster_group = 8;
  return schedule;
}

// For fp32 inputs. The tiles of the last waves may be split.
GemmPlan search_alone(const MatmulProblem& problem, const Arch& arch, Chooser& chooser) {
  const bool ragged = problem.ragged != Ragged::kNone;
  const bool may_split = !ragged && problem.batches == 1 && !problem.options.batch_invariant;
  // A group may well have four times the mean.
  const int64_t tokens =
      min(int64_t{4} * ceil_div(problem.n, ragged ? problem.batches : 1), problem.n);
  GemmPlan best;
  for (const auto& [kernel, tile] : kInstances) {
    if (tile.packed != problem.packed.has_value()) continue;
    const GemmSchedule whole = schedule_of(problem, tile);
    const auto offer = [&](int split_tiles, int splits) {
      GemmPlan plan;
      GemmSchedule& schedule = plan.schedule = whole;
      split_last_tiles(schedule, split_tiles, splits, problem.k, Fp32Tile::kBlockK);
      if (schedule.splits != splits) return;
      const int64_t grid_x =
          splits > 1 ? schedule.work_tiles() : whole.tiles_m * ceil_div(tokens, tile.tokens);
      plan.add(Role::kMain, launch_of(kernel, grid_x, problem.batches + (ragged ? 1 : 0), arch));
      add_reduction(plan);
      if (chooser.prefers(kernel, {{"splits", splits}, {"split_tiles", schedule.split_tiles}},
                          [=] { return fp32_microseconds(problem, schedule, tile, arch); }))
        best = plan;
    };
    offer(0, 1);
    // With less than a full wave of whole tiles, two of them could land on one unit.
    const int wave = tile.resident() * arch.compute_units;
    const int max_partials = kMaxPartialBytes / 4 / whole.tile_elements();
    for (int tiles = whole.whole_tiles % wave;
         may_split && tiles <= min(whole.whole_tiles, max_partials / 2); tiles += wave) {
      for (int splits = 2;
           tiles > 0 && splits <= min(max_partials / tiles, problem.k / kMinKPerSplit); ++splits)
        offer(tiles, splits);
    }
  }
  return best;
}

}  // namespace

GemmPlan plan_fp32_gemm(const MatmulProblem& problem, const Arch& arch) {
  if (is_idle(problem, arch)) return {};
  return tuned(problem, arch,
               [&](Chooser& chooser) { return search_alone(problem, arch, chooser); });
}

GemmPlan plan_range_check(const MatmulProblem& problem, RangeCheck check, const Arch& arch) {
  if (is_idle(problem, arch) || problem.k == 0) return {};
  const Fp32Variant tile = {problem.packed.has_value(), 64};
  GemmPlan plan;
  plan.schedule = schedule_of(problem, tile);
  // It seldom has work to do, so it has few workgroups.
  const int64_t tiles = min(int64_t{plan.schedule.tiles_m} * plan.schedule.tiles_n,
                            arch.compute_units / problem.batches);
  if (check == RangeCheck::kRepeat)
    plan.add(Role::kMain, launch_of(kernel_for(kInstances, tile), tiles, problem.batches, arch));
  const WeightFormat format = problem.format.value_or(WeightFormat());
  const int64_t scales =
      int64_t{problem.m} * problem.k / format.group_size / (format.nested ? kNestedBlocks : 1);
  if (!problem.packed && scales > kMaxScalesForAll) {
    const int64_t splits = min(ceil_div(scales, kMaxScalesForAll / 4), kMaxScaleSplits);
    const Launch launch = launch_of("gemm_largest_scales", splits, problem.batches, arch);
    plan.add(Role::kPrepareA, launch, round_up(4 * launch.grid.count(), kWorkspaceAlignment));
  }
  if (check == RangeCheck::kRepeat && problem.accumulate) {
    const int batches = problem.ragged == Ragged::kNone ? problem.batches : 1;
    plan.add(Role::kPrepareOut, plan.main(),
             int64_t{problem.m} * problem.n * batches * size_of(problem.out_type));
  }
  return plan;
}

}  // namespace wavefit
