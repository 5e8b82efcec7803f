// Plans the small Hopper kernel.
#pragma once

#include "ops/matmul/common/plan.h"
#include "ops/matmul/hopper/small/config.h"

namespace wavefit {

struct SmallPlan : GemmPlan {
  SmallShape shape = {};
};

// 0 for NF4 and FP4, 1 for integers whose scales fit, and 2 for the other packed weights.
int decoder_kind(const GemmProblem& problem);

// Has no steps unless the chooser prefers one of this kernel's candidates.
SmallPlan search_hopper_small(const GemmProblem& problem, const Arch& arch, Chooser& chooser);

void explain_hopper_small(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                          const SmallShape& shape);

}  // namespace wavefit
