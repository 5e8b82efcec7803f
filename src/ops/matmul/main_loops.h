// Chooses among the main loops, and launches one with the steps around it. They take dense, batched
// and grouped GEMMs of 16-bit or 8-bit operands, or of a 4-bit weight.
#pragma once

#include <optional>
#include "backends/gpu.h"
#include "ops/matmul/common/loop_weight.h"
#include "ops/matmul/common/params.h"
#include "ops/matmul/common/plan.h"
#include "ops/matmul/hopper/config.h"
#include "ops/matmul/hopper/small/config.h"

namespace wavefit {

struct LoopPlan : GemmPlan {
  std::optional<HopperShape> hopper;  // if it is for that kernel
  std::optional<SmallShape> small;    // likewise
};

// These two have no steps unless the chooser prefers one of their kernels' candidates.
LoopPlan search_hopper_loops(const GemmProblem& problem, const Arch& arch, Chooser& chooser);
LoopPlan search_portable_loop(const GemmProblem& problem, const Arch& arch, Chooser& chooser);
double hopper_loop_microseconds(const GemmProblem& problem, const LoopPlan& plan, const Arch& arch);

LoopPlan plan_main_loop(const GemmProblem& problem, const Arch& arch);
Explanation explain_main_loop(const GemmProblem& problem, const LoopPlan& plan, const Arch& arch);

// `weight` is mma_a if the problem is a 4-bit one, and else null.
void launch_main_loop(Gpu& gpu, const GemmProblem& problem, const LoopPlan& plan,
                      const ScaledMatmul& matmul, const LoopWeight* weight, void* workspace,
                      const Submission& submission);

}  // namespace wavefit
