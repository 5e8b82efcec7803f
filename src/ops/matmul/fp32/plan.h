// Plans the kernel that multiplies a 4-bit weight in fp32.
#pragma once

#include "ops/matmul/common/plan.h"

namespace wavefit {

// For fp32 inputs, which the main loops would round.
GemmPlan plan_fp32_gemm(const MatmulProblem& problem, const Arch& arch);

// How a GEMM with fp16 inputs deals with weights that are outside fp16's range.
enum class RangeCheck : uint8_t {
  kNone,
  kInLoop,  // the main loop reads the largest scale, and divides by it
  kRepeat,  // this kernel follows the main loop and reads it, and ends at once if it is in range
};

// Before the main loop, steps may find the scales' maxima and save the old output. Any kMain step
// follows the main loop.
GemmPlan plan_range_check(const MatmulProblem& problem, RangeCheck check, const Arch& arch);

}  // namespace wavefit
