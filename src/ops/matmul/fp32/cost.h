// Estimates the time of the kernel that multiplies a 4-bit weight in fp32.
#pragma once

#include "ops/matmul/common/problem.h"
#include "ops/matmul/fp32/params.h"
#include "tuning/cost_model.h"

namespace wavefit {

double fp32_microseconds(const GemmProblem& problem, const GemmSchedule& schedule,
                         const Fp32Variant& tile, const Arch& arch);
CostModel fp32_cost_model();

}  // namespace wavefit
