// Decodes a 4-bit weight into the workspace, a panel of its rows at a time, and multiplies each as
// a 16-bit operand. That serves where no main loop can read the weight, and where one would decode
// it for too many tiles. Where the tokens need a copy, they too go some at a time.
#pragma once

#include "ops/matmul/main_loops.h"
#include "tuning/cost_model.h"

namespace wavefit {

// Exceeded only where a panel of 8 rows of every expert does not fit, and by a grouped GEMM's copy
// of its activations.
inline constexpr int64_t kPanelWorkspaceBytes = 32'000'000;

// A panel has all of K and all batches, and starts the workspace. The main step is that of the
// first sub-GEMM.
struct PanelPlan : Plan {
  int rows = 0;
  int tokens = 0;           // rows of mma_b at a time, so that a copy of them fits too
  int64_t pitch = 0;        // the panel's leading stride, in elements
  int64_t panel_bytes = 0;  // 0 if the main loop decodes the weight
  LoopPlan sub_plans[2]
                    [2];  // by whether the panel, and then the run of tokens, is a shorter last one
};

bool needs_panels(const GemmProblem& problem, const Arch& arch);
PanelPlan plan_panels(const GemmProblem& problem, const Arch& arch);

// For a problem that Hopper's main loop, or the portable one, could decode. These have no steps
// unless the chooser prefers panels.
PanelPlan search_panels(const GemmProblem& problem, const Arch& arch, Chooser& chooser);
PanelPlan search_portable_panels(const GemmProblem& problem, const Arch& arch, Chooser& chooser);
CostModel panel_cost_model();

Explanation explain_panels(const GemmProblem& problem, const PanelPlan& plan, const Arch& arch);
void launch_panels(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                   const Matmul& matmul, const LoopWeight& weight, void* workspace,
                   const Submission& submission);

}  // namespace wavefit
