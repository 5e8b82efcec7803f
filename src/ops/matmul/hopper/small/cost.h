// Estimates the small Hopper kernel's time.
#pragma once

#include "ops/matmul/hopper/small/plan.h"
#include "tuning/cost_model.h"

namespace wavefit {

// `problem` is after swap_ab.
double small_microseconds(const GemmProblem& problem, const SmallPlan& plan, const Arch& arch);

// No more than that, for any plan with this tile.
double small_floor(const GemmProblem& problem, int rows, int width, const Arch& arch);

CostModel small_cost_model();

}  // namespace wavefit
