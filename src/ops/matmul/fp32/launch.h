#pragma once

#include "backends/gpu.h"
#include "ops/matmul/common/loop_weight.h"
#include "ops/matmul/common/params.h"
#include "ops/matmul/common/plan.h"
#include "ops/matmul/fp32/params.h"

namespace wavefit {

// Launches the steps that come before the main loop, and gives the parameters of those after it.
Fp32Gemm prepare_fp32_gemm(Gpu& gpu, const GemmPlan& plan, const Matmul& matmul,
                           const QuantizedWeight& weight, void* workspace,
                           const Submission& submission);

// Of a single matrix: those that the steps found, or else the weight's own scales.
ScaleMaxima maxima_of(const Fp32Gemm& gemm, const Weight4bit& weight);

void launch_fp32_gemm(Gpu& gpu, const GemmPlan& plan, const Fp32Gemm& gemm,
                      const QuantizedWeight& weight, const Submission& submission);

}  // namespace wavefit
