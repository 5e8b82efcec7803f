// Plans the kernel that multiplies a 4-bit weight in fp32.
//
// The main loops round weights to the inputs' type. That cannot serve fp32 inputs, so there this
// kernel runs alone. With fp16 inputs it follows a main loop, reads the weight's largest scale, and
// ends at once unless that is outside fp16's range.
#pragma once

#include "ops/matmul/common/plan.h"

namespace wavefit {

// Before the main loop, steps may find the scales' maxima and save the old output. The kMain step
// follows the main loop. There are no steps if the problem has no use for this kernel.
GemmPlan plan_fp32_gemm(const MatmulProblem& problem, const Arch& arch);

}  // namespace wavefit
