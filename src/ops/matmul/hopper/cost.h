// Estimates the Hopper kernel's time, so that the planner can compare its choices.
#pragma once

#include "ops/matmul/hopper/plan.h"

namespace wavefit {

// Includes the copies and the split-K reduction. `problem` is after swap_ab.
double hopper_microseconds(const GemmProblem& problem, const HopperPlan& plan, const Arch& arch);

}  // namespace wavefit
