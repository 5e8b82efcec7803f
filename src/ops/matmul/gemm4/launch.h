// Launches the small-M 4-bit kernels.
#pragma once

#include "backends/gpu.h"
#include "ops/matmul/gemm4/params.h"
#include "ops/matmul/gemm4/plan.h"

namespace wavefit {

// `workspace` is aligned, and as large as the plan asks.
void launch_gemm4(Gpu& gpu, const Gemm4Problem& problem, const Gemm4Plan& plan,
                  const Matmul& matmul, const Weight4bit& weight, void* workspace,
                  const Submission& submission);

// `matmul` has the weight as mma_a.
Gemm4Operands gemm4_operands(const Matmul& matmul, const Weight4bit& weight, bool transpose);

// The first of the `gemms` says where the whole result starts.
void launch_merged(Gpu& gpu, const Gemm4Problem& problem, const Gemm4Plan& plan,
                   std::span<const Gemm4Operands> gemms, const Submission& submission);

}  // namespace wavefit
