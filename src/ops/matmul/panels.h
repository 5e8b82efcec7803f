// Plans a 4-bit product in pieces, to bound its workspace. Where no main loop can read the weight,
// panels of its lines are decoded, and each is multiplied as a 16-bit operand. Where the tokens
// need a copy, they go some at a time.
#pragma once

#include "ops/matmul/main_loops.h"

namespace wavefit {

// Passed only by experts so many and so deep that a panel of 8 lines does not fit, and by a grouped
// product's copy of its activations.
inline constexpr int64_t kPanelWorkspaceBytes = 32'000'000;

// A panel has all of the depth and all batches, and starts the workspace. The launch is that of the
// first piece's main loop.
struct PanelPlan : Plan {
  int lines = 0;
  int tokens = 0;           // of the right operand at a time, so that a copy of them fits too
  int64_t pitch = 0;        // between the panel's contiguous runs, in elements
  int64_t panel_bytes = 0;  // 0 if the main loop decodes the weight
};

bool needs_panels(const GemmProblem& problem, const Arch& arch);
PanelPlan plan_panels(const GemmProblem& problem, const Arch& arch);
Explanation explain_panels(const GemmProblem& problem, const Arch& arch);
void launch_panels(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                   const Matmul& matmul, const Weight4bit& weight, void* workspace,
                   const Submission& submission);

}  // namespace wavefit
