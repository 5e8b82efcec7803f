// Plans a 4-bit product in pieces, to bound its workspace. Where no main loop can read the weight,
// panels of its lines are decoded, and each is multiplied as a 16-bit operand. Where the tokens
// need a copy, they go some at a time.
#pragma once

#include "plan/gemm.h"
#include "plan/gemm_fp32.h"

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

// Some of a panel's lines times some tokens.
struct PanelPiece {
  GemmProblem problem;
  GemmPlan plan;
};

bool needs_panels(const GemmProblem& problem, const Arch& arch);
PanelPlan plan_panels(const GemmProblem& problem, const Arch& arch);
PanelPiece plan_piece(const GemmProblem& whole, const PanelPlan& panels, int lines, int tokens,
                      const Arch& arch);
Launch plan_panel_decode(int64_t vectors, int batches);

// Of a problem with panels or without.
Explanation explain_product(const GemmProblem& problem, const Arch& arch,
                            const Fp32Details& details);

}  // namespace wavefit
