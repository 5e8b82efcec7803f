#pragma once

#include "ops/matmul/packed/plan.h"

namespace wavefit {

double packed_microseconds(const PackedProblem& problem, const PackedPlan& plan, const Arch& arch);

}  // namespace wavefit
