// Turns a plan of the GEMM family into launches.
#pragma once

#include "backends/gpu.h"
#include "core/operands.h"
#include "plan/gemm.h"

namespace wavefit {

// `weight` is the left operand if the problem is a 4-bit one, and else null.
void launch_gemm(Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan,
                 const ScaledProduct& product, const Weight4bit* weight, void* workspace,
                 const Submission& submission);

}  // namespace wavefit
