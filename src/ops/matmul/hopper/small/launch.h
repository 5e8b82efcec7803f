// Launches the small Hopper kernel.
#pragma once

#include "backends/gpu.h"
#include "ops/matmul/common/loop_weight.h"
#include "ops/matmul/common/params.h"
#include "ops/matmul/common/problem.h"
#include "ops/matmul/hopper/small/config.h"

namespace wavefit {

// `problem` is after swap_ab. `weight` is mma_a if that has 4 bits, and else null.
void launch_hopper_small(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                         const SmallShape& shape, const GemmParams& params,
                         const LoopWeight* weight, const Submission& submission);

}  // namespace wavefit
