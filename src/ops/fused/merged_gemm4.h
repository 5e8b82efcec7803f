// Several 4-bit GEMMs of one input, such as Q, K and V, or gate and up with SwiGLU.
#pragma once

#include <vector>

#include "ops/matmul/route.h"

namespace wavefit {

struct MergedGemm4 {
  // Each has its own columns of the result or, if `gated`, all of them.
  std::vector<MatmulOperands> gemms;
  bool gated;
};

// One launch if the small-M kernels take it. Otherwise each GEMM runs by itself, and gate and up
// wait for SwiGLU at the start of the workspace.
struct MergedPlan {
  std::variant<std::monostate, SmallMPlan, PackedPlan> one_launch;
  int64_t gate_and_up_bytes = 0;
  int64_t workspace_bytes = 0;

  [[nodiscard]] bool is_one_launch() const { return one_launch.index() != 0; }
};

// A null `gpu` is the CPU.
MergedPlan plan_merged(const MergedGemm4& merged, Gpu* gpu);
Explanation explain_merged(const MergedPlan& one_launch, const Arch& arch);
int64_t workspace_bound(const MergedGemm4& merged, Gpu* gpu);
void run_merged(Gpu* gpu, const MergedGemm4& merged, const MergedPlan& plan, void* workspace,
                const Submission& submission);

}  // namespace wavefit
