// What the main loops' planners share.
#pragma once

#include "ops/matmul/common/problem.h"
#include "ops/matmul/common/schedule.h"
#include "tuning/tuning.h"

namespace wavefit {

// A, B, M and N are as the main loop sees them. Steps may copy mma_a and mma_b before it, and do a
// split-K reduction after it.
struct GemmPlan : Plan {
  bool swap_ab = false;  // the main loop gets Matmul::transposed()
  GemmSchedule schedule = {};
  OperandForm a_form;  // as the copies take them, which may be less than the problem knows
  OperandForm b_form;
};

inline constexpr int64_t kMaxPartialBytes = 30'000'000;  // a 4-bit workspace is at most 32 MB

// The scaled loop takes the rest.
inline bool portable_loop_takes(const GemmProblem& problem) {
  return !problem.is_8_bit() && !problem.is_preshuffled();
}

// A main loop's tile in the caller's terms, which a plan's parameters and the tuning tables use.
struct CallerTile {
  int m;
  int n;
  int swap_ab;
};

CallerTile caller_tile(const GemmProblem& problem, bool swap_ab, int tile_m, int tile_n);

// Whole tiles in one raster group, for the planner to adjust. A ragged axis's count is unused.
GemmSchedule whole_tiles(const GemmProblem& problem, int tile_m, int tile_n);

// Splits K of the last `tiles` at most `splits` ways, into whole K blocks.
void split_last_tiles(GemmSchedule& schedule, int tiles, int splits, int k, int block_k);

// The copy of an MN-major operand is MN-major, and any other is K-major. These give its leading
// stride, in elements, and its size.
int64_t copy_stride(const OperandForm& form, int rows, int k);
int64_t copy_bytes(const OperandForm& form, int rows, int k);

// Adds the step that reduces a split K through the workspace, if the schedule has one.
void add_reduction(GemmPlan& plan);

// `problem` is as the main loop sees it.
void add_copies(GemmPlan& plan, const GemmProblem& problem, bool copies_a, bool copies_b);

}  // namespace wavefit
