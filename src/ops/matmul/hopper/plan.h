// Plans the Hopper kernel.
#pragma once

#include "ops/matmul/common/plan.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

struct HopperPlan : GemmPlan {
  HopperShape shape = {};
};

// Whether each K block is promoted: accumulated apart, then added in fp32.
bool promotes(const GemmProblem& problem);

PackedStage packed_stage(const GemmProblem& problem, const PackedFormat& format);

// Whether a packed weight's scales take two 16-bit parts.
bool splits_scales(const GemmProblem& problem);

// Whether an earlier kernel makes an aligned copy of mma_a.
inline bool copies_a(const GemmProblem& problem, LoaderKind loader) {
  return loader == LoaderKind::kTma && !problem.mma_a.aligned;
}
PromotedLoops promoted_loops(const GemmProblem& problem, BlockScales scales, bool narrow);

// Has no steps unless the chooser prefers one of this kernel's candidates.
HopperPlan search_hopper_gemm(const GemmProblem& problem, const Arch& arch, Chooser& chooser);

// Makes a planned grouped GEMM store the activation of mma_a's gate and up rows, if a kernel can.
// Its output must then be bf16, aligned and column-major. `problem` is after swap_ab.
bool fuse_activation(const GemmProblem& problem, const Activation& activation, GemmPlan& plan,
                     HopperShape& shape);

// Whether the Hopper kernels are tried before the portable loop.
bool is_for_hopper(const GemmProblem& problem, const Arch& arch);

// How many compute units clusters of this size can fill.
int units_for_clusters(int size, const Arch& arch);

// K blocks in one stage of mma_a.
int a_stage_k_blocks(const GemmProblem& problem, const HopperShape& shape);

// Whether this kernel takes the problem's 4-bit weight though its stored rows are unaligned.
bool shifts_weight(const GemmProblem& problem, const Arch& arch);

// Adds what is particular to this kernel. `problem` is after swap_ab.
void explain_hopper_gemm(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                         const HopperShape& shape, const Arch& arch);

}  // namespace wavefit
