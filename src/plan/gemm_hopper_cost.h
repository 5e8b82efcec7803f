// Estimates how long the Hopper main loop takes, so that the planner can compare its choices.
#pragma once

#include "plan/gemm.h"

namespace wavefit {

// With the copies and the join. `problem` is as the loop sees it.
double hopper_microseconds(const GemmProblem& problem, const GemmPlan& plan, const Arch& arch);

}  // namespace wavefit
