#include "ops/matmul/common/plan.h"

#include "ops/common/striding.h"

namespace wavefit {
CallerTile caller_tile(const GemmProblem& problem, bool swapped, int tile_rows, int tile_columns) {
  // A 4-bit weight is the caller's right operand, though it comes as the left.
  if (swapped != problem.is_4_bit()) return {tile_columns, tile_rows, 1};
  return {tile_rows, tile_columns, 0};
}

GemmSchedule whole_tiles(const GemmProblem& problem, int tile_rows, int tile_columns) {
  const int down = ceil_div(problem.rows, tile_rows);
  const int across = ceil_div(problem.columns, tile_columns);
  const int64_t tiles = int64_t{down} * across * problem.batches;
  return {.tile_rows = tile_rows,
          .tile_columns = tile_columns,
          .down = down,
          .across = across,
          .band = across,
          .chiplets = 1,
          .whole_tiles = problem.ragged == Ragged::kNone ? static_cast<int>(tiles) : 0,
          .split_tiles = 0,
          .splits = 1,
          .split_depth = problem.depth,
          .granule = problem.ragged == Ragged::kRows ? tile_rows : tile_columns};
}

void split_last_tiles(GemmSchedule& schedule, int tiles, int splits, int depth, int step_depth) {
  if (splits == 1 || depth <= step_depth) return;
  schedule.split_depth = ceil_div(ceil_div(depth, step_depth), splits) * step_depth;
  schedule.splits = (depth - 1) / schedule.split_depth + 1;
  schedule.split_tiles = tiles;
  schedule.whole_tiles -= tiles;
}

// Longer runs start on sectors or cache lines, which are quicker to read and cost little room.
int64_t copy_stride(const OperandForm& form, int lines, int depth) {
  const int64_t bytes = int64_t{form.by_lines() ? lines : depth} * size_of(form.type);
  return round_up(bytes, bytes < 256 ? 16 : bytes < 2048 ? 32 : 128) / size_of(form.type);
}

int64_t copy_bytes(const OperandForm& form, int lines, int depth) {
  return size_of(form.type) * copy_stride(form, lines, depth) * (form.by_lines() ? depth : lines) *
         form.batches;
}

void add_reduction(GemmPlan& plan) {
  const GemmSchedule& schedule = plan.schedule;
  if (schedule.split_tiles == 0) return;
  const int across = ceil_div(schedule.tile_elements(), kRunLength * kStridingThreads);
  plan.add(Role::kFinish, {"gemm_join", {across, schedule.split_tiles}, {kStridingThreads}},
           int64_t{4} * schedule.tile_elements() * schedule.split_tiles * schedule.splits);
}

void add_copies(GemmPlan& plan, const GemmProblem& problem, bool copies_left, bool copies_right) {
  const auto add = [&](Role role, const OperandForm& form, int lines) {
    const int64_t bytes = copy_bytes(form, lines, problem.depth);
    plan.add(role, striding_launch("gemm_repack", bytes / 16), bytes);
  };
  if (copies_left && problem.depth > 0) add(Role::kPrepareA, problem.left, problem.rows);
  if (copies_right && problem.depth > 0) add(Role::kPrepareB, problem.right, problem.columns);
}

}  // namespace wavefit
