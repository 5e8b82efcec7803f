// Launches the Hopper main loop, with the tensor maps that it reads its operands through.
#pragma once

#include "backends/gpu.h"
#include "kernels/gemm/hopper/params.h"
#include "plan/gemm.h"

namespace wavefit {

// `problem` and the products are as the loop sees them. A list's maps go to `workspace`.
void launch_hopper_gemm(Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan,
                        const GemmParams& params, std::span<const Product> list, void* workspace,
                        const Submission& submission);

}  // namespace wavefit
