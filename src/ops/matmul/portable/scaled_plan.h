// Plans the main loop for 8-bit or preshuffled weights that sm_80 and AMD's GPUs share.
#pragma once

#include "ops/matmul/common/plan.h"

namespace wavefit {

// Takes any such problem that has an output. Its mma_b is the weight.
GemmPlan plan_scaled_gemm(const GemmProblem& problem, const Arch& arch, Chooser& chooser);

// Adds this loop's parameters and reasons. `problem` is after swap_ab.
void explain_scaled_gemm(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                         const Arch& arch);

}  // namespace wavefit
