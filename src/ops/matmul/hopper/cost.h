// Estimates how long the Hopper main loop takes, so that the planner can compare its choices.
#pragma once

#include "ops/matmul/hopper/plan.h"

namespace wavefit {

// With the copies and the join. `problem` is as the loop sees it.
double hopper_microseconds(const GemmProblem& problem, const HopperPlan& plan, const Arch& arch);

}  // namespace wavefit
