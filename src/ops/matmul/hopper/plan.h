// Plans the Hopper main loop.
#pragma once

#include <optional>
#include "ops/matmul/common/plan.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

struct HopperPlan : GemmPlan {
  HopperShape shape = {};
};

// Whether the sums of each step are added to separate totals.
bool promotes(const GemmProblem& problem);
PromotedLoops promoted_loops(const GemmProblem& problem, BlockScales scales, bool narrow);

// Nothing, for a problem that is left to the portable loop.
std::optional<HopperPlan> plan_hopper_gemm(const GemmProblem& problem, const Arch& arch);

// How many compute units clusters of this size can fill.
int units_for_clusters(int size, const Arch& arch);

// How many steps one slot of the left operand holds.
int left_slot_steps(const GemmProblem& problem, const HopperShape& shape);

// Whether this loop takes the problem's 4-bit weight though its stored rows are not aligned.
bool shifts_weight(const GemmProblem& problem, const Arch& arch);

// Adds what is particular to this loop. `problem` is as the loop sees it.
void explain_hopper_gemm(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                         const HopperShape& shape, const Arch& arch);

}  // namespace wavefit
