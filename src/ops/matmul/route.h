// The one place that chooses how a GEMM runs: on the small-M kernels, on a main loop, or on a main
// loop in panels.
#pragma once

#include <variant>
#include "ops/matmul/fp32/plan.h"
#include "ops/matmul/gemm4/plan.h"
#include "ops/matmul/gemm8/plan.h"
#include "ops/matmul/packed/plan.h"
#include "ops/matmul/panels.h"

namespace wavefit {

// The operands of one call.
struct MatmulOperands {
  ScaledMatmul matmul;
  std::optional<QuantizedWeight> weight;  // mma_a, if that has 4 bits
  bool transpose = true;                  // the weight is stored [N, K]

  // Puts a weight in the place of B, and swaps the operands, as kernels take it as mma_a.
  void take_weight(const QuantizedWeight& stored, bool transposed);

  [[nodiscard]] MatmulProblem problem(MatmulOp op, GemmOptions options) const;
};

struct SmallMPlan : Gemm4Plan {
  Gemm4Problem problem;
};

using Route = std::variant<LoopPlan, PanelPlan, SmallMPlan, Gemm8Plan, PackedPlan>;

// The route's memory starts the workspace. That of the fp32 kernel follows, and then the gather's.
struct MatmulPlan {
  Route route;
  RangeCheck range_check = RangeCheck::kNone;
  GemmPlan fp32;
  Plan gather;  // see packed/gather.h
  int64_t fp32_offset = 0;
  int64_t gather_offset = 0;
  int64_t workspace_bytes = 0;
};

MatmulPlan plan_matmul(const MatmulProblem& problem, const Arch& arch);
Explanation explain_matmul(const MatmulProblem& problem, const Arch& arch);

// No less than the workspace of the same problem with this M or a smaller one.
int64_t workspace_bound(const MatmulProblem& problem, const Arch& arch);

// A null `gpu` is the CPU. `workspace` is aligned, and as large as the plan asks.
void run_matmul(Gpu* gpu, const MatmulProblem& problem, const MatmulPlan& plan,
                const MatmulOperands& operands, void* workspace, const Submission& submission);

}  // namespace wavefit
