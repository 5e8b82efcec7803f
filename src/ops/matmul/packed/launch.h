#pragma once

#include "backends/gpu.h"
#include "formats/quantized_weight.h"
#include "ops/matmul/packed/plan.h"

namespace wavefit {

struct PackedOperands {
  Matmul matmul;  // the weight is mma_a
  QuantizedWeight weight;
};

// One GEMM, or several of one input.
void launch_packed(Gpu& gpu, const PackedPlan& plan, std::span<const PackedOperands> gemms,
                   const Submission& submission);

PackedParams packed_params(const PackedPlan& plan, std::span<const PackedOperands> gemms);

}  // namespace wavefit
