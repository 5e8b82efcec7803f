// Plans the kernel of device/chained.h, and estimates its time.
#pragma once

#include "ops/matmul/hopper/small/plan.h"
#include "tuning/cost_model.h"

namespace wavefit {

// Has no steps unless the chooser prefers one of this kernel's candidates.
SmallPlan search_hopper_chained(const GemmProblem& problem, const Arch& arch, Chooser& chooser);
void explain_hopper_chained(Explanation& text, const SmallShape& shape);
CostModel chained_cost_model();

}  // namespace wavefit
