#pragma once

#include "ops/matmul/packed/plan.h"
#include "tuning/cost_model.h"

namespace wavefit {

double packed_microseconds(const PackedProblem& problem, const PackedPlan& plan, const Arch& arch);

CostModel packed_cost_model();

}  // namespace wavefit
