// Builds the Hopper kernel's tensor maps, and launches it.
#pragma once

#include "backends/gpu.h"
#include "ops/matmul/common/problem.h"
#include "ops/matmul/hopper/params.h"

namespace wavefit {

// `problem` and the matmuls are after swap_ab. A list's maps go to `workspace`.
void launch_hopper_gemm(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                        const HopperShape& shape, const GemmParams& params,
                        const ScaleMaxima& maxima, std::span<const Matmul> list, void* workspace,
                        const Submission& submission);

void launch_hopper_packed(Gpu& gpu, const GemmProblem& problem, const Launch& launch,
                          const HopperShape& shape, const GemmParams& params,
                          const PackedWeight& weight, void* workspace,
                          const Submission& submission);

}  // namespace wavefit
