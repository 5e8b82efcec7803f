// Estimates the times of the transpose kernels.
#pragma once

#include "ops/transpose/plan.h"
#include "tuning/cost_model.h"

namespace wavefit {

double transpose_microseconds(const Permutation& permutation, const TransposePlan& plan,
                              const Arch& arch);

CostModel transpose_cost_model();

}  // namespace wavefit
