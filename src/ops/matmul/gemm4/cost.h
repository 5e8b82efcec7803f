// Estimates the time of a tensor-core 4-bit GEMM, to rank plans.
#pragma once

#include "ops/matmul/gemm4/plan.h"
#include "tuning/cost_model.h"

namespace wavefit {

// Each slice takes `block_k` of K at a time.
double estimate_microseconds(const Gemm4Problem& problem, const Gemm4Plan& plan, int block_k,
                             const Arch& arch);

CostModel gemm4_cost_model();

}  // namespace wavefit
