// Estimates the time of a tensor-core 4-bit GEMM, to rank plans.
#pragma once

#include "ops/matmul/gemm4/plan.h"

namespace wavefit {

// `step_depth` is how much of K one slice takes in one step.
double estimate_microseconds(const Gemm4Problem& problem, const Gemm4Plan& plan, int step_depth,
                             const Arch& arch);

}  // namespace wavefit
