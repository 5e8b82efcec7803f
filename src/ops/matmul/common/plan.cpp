#include "ops/matmul/common/plan.h"

#include "ops/common/striding.h"

namespace wavefit {
CallerTile caller_tile(const GemmProblem& problem, bool swap_ab, int tile_m, int tile_n) {
  // A 4-bit weight is the caller's B, though it comes as mma_a.
  if (swap_ab != problem.is_4_bit()) return {tile_n, tile_m, 1};
  return {tile_m, tile_n, 0};
}

GemmSchedule whole_tiles(const GemmProblem& problem, int tile_m, int tile_n) {
  const int tiles_m = ceil_div(problem.m, tile_m);
  const int tiles_n = ceil_div(problem.n, tile_n);
  const int64_t tiles = int64_t{tiles_m} * tiles_n * problem.batches;
  return {.tile_m = tile_m,
          .tile_n = tile_n,
          .tiles_m = tiles_m,
          .tiles_n = tiles_n,
          .raster_group = tiles_n,
          .chiplets = 1,
          .whole_tiles = problem.ragged == Ragged::kNone ? static_cast<int>(tiles) : 0,
          .split_tiles = 0,
          .splits = 1,
          .k_per_split = problem.k,
          .granule = problem.ragged == Ragged::kM ? tile_m : tile_n};
}

void split_last_tiles(GemmSchedule& schedule, int tiles, int splits, int k, int block_k) {
  if (splits == 1 || k <= block_k) return;
  schedule.k_per_split = ceil_div(ceil_div(k, block_k), splits) * block_k;
  schedule.splits = (k - 1) / schedule.k_per_split + 1;
  schedule.split_tiles = tiles;
  schedule.whole_tiles -= tiles;
}

// Longer rows start on sectors or cache lines, which are quicker to read and cost little room.
int64_t copy_stride(const OperandForm& form, int rows, int k) {
  const int64_t bytes = int64_t{form.mn_major() ? rows : k} * size_of(form.type);
  return round_up(bytes, bytes < 256 ? 16 : bytes < 2048 ? 32 : 128) / size_of(form.type);
}

int64_t copy_bytes(const OperandForm& form, int rows, int k) {
  return size_of(form.type) * copy_stride(form, rows, k) * (form.mn_major() ? k : rows) *
         form.batches;
}

void add_reduction(GemmPlan& plan) {
  const GemmSchedule& schedule = plan.schedule;
  if (schedule.split_tiles == 0) return;
  const int grid_x = ceil_div(schedule.tile_elements(), kFloat4Size * kStridingThreads);
  plan.add(Role::kFinish, {"gemm_join", {grid_x, schedule.split_tiles}, {kStridingThreads}},
           int64_t{4} * schedule.tile_elements() * schedule.split_tiles * schedule.splits);
}

void add_copies(GemmPlan& plan, const GemmProblem& problem, bool copies_a, bool copies_b) {
  const auto add = [&](Role role, const OperandForm& form, int rows) {
    const int64_t bytes = copy_bytes(form, rows, problem.k);
    plan.add(role, striding_launch("gemm_repack", bytes / 16), bytes);
  };
  plan.a_form = problem.mma_a;
  plan.b_form = problem.mma_b;
  if (copies_a && problem.k > 0) add(Role::kPrepareA, problem.mma_a, problem.m);
  if (copies_b && problem.k > 0) add(Role::kPrepareB, problem.mma_b, problem.n);
}

}  // namespace wavefit
