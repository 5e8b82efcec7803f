#pragma once

#include "backends/gpu.h"
#include "ops/matmul/fp32/params.h"

namespace wavefit {

// Launches the steps that come before the main loop, and gives the parameters of the one after it.
Fp32GemmParams prepare_fp32_gemm(Gpu& gpu, const Plan& plan, const Matmul& matmul,
                                 const Weight4bit& weight, void* workspace,
                                 const Submission& submission);

}  // namespace wavefit
