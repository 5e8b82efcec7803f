// Launches the Hopper main loop, with the tensor maps that it reads its operands through.
#pragma once

#include "backends/gpu.h"
#include "ops/matmul/common/problem.h"
#include "ops/matmul/hopper/params.h"

namespace wavefit {

// `problem` and the products are as the loop sees them. A list's maps go to `workspace`.
void launch_hopper_gemm(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                        const HopperShape& shape, const GemmParams& params,
                        std::span<const Matmul> list, void* workspace,
                        const Submission& submission);

}  // namespace wavefit
