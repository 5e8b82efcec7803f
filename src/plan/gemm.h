// Plans the GEMM family: dense, batched and grouped products of 16-bit or 8-bit operands, or of a
// 4-bit weight.
#pragma once

#include <optional>

#include "layout/gemm_schedule.h"
#include "layout/hopper_gemm.h"
#include "plan/chooser.h"
#include "plan/gemm_problem.h"
#include "plan/plan.h"

namespace wavefit {

// An operand's copy in the workspace. It keeps its contiguous axis, or gets the depth as that.
struct Repack {
  Launch launch;
  OperandForm form;
  int64_t offset;  // in bytes
  int64_t leading_stride;
};

enum class MainLoop : uint8_t { kPortable, kScaled, kHopper };

// The one launch is the main loop's. Left, right, rows and columns are as that sees them.
struct GemmPlan : Plan {
  MainLoop loop = MainLoop::kPortable;
  bool swapped = false;  // the main loop gets Product::transposed()
  GemmSchedule schedule = {};
  HopperShape hopper = {};
  std::optional<Repack> left_copy;
  std::optional<Repack> right_copy;
  std::optional<Launch> join;  // its partial sums start the workspace
};

GemmPlan plan_gemm(const GemmProblem& problem, const Arch& arch);
Explanation explain_gemm(const GemmProblem& problem, const Arch& arch);

// For the main loops' planners.

inline constexpr int64_t kMostPartialBytes = 30'000'000;  // a 4-bit workspace is at most 32 MB

// The scaled loop takes the rest.
inline bool portable_loop_takes(const GemmProblem& problem) {
  return !problem.is_8_bit() && !problem.is_preshuffled();
}

// A main loop's tile in the caller's terms, which a plan's parameters and the tuning tables use.
struct CallerTile {
  int m;
  int n;
  int swapped;
};

CallerTile caller_tile(const GemmProblem& problem, bool swapped, int tile_rows, int tile_columns);

// Whole tiles in one band, for the planner to adjust. Along a ragged axis the count is unused.
GemmSchedule whole_tiles(const GemmProblem& problem, int tile_rows, int tile_columns);

// Splits the last `tiles` into at most `splits` parts, each a whole number of steps.
void split_last_tiles(GemmSchedule& schedule, int tiles, int splits, int depth, int step_depth);

// For a helper kernel whose threads take `items` in turn.
Launch striding_launch(Kernel kernel, int64_t items);

// The bytes that a copy of an operand with this many lines takes.
int64_t copy_bytes(const OperandForm& form, int lines, int depth);

// Ends a plan whose schedule is settled: adds the join and the copies, and reserves their memory.
// `problem` is as the main loop sees it.
void add_helpers(GemmPlan& plan, const GemmProblem& problem, bool copies_left, bool copies_right);

}  // namespace wavefit
