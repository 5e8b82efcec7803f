#pragma once

#include "ops/matmul/cpu/output.h"

namespace wavefit::cpu {

// Computes a block that has all of the output's rows. `weight` is mma_a, and K is not 0.
void quantized_gemm(const ScaledMatmul& matmul, const QuantizedWeight& weight, const Block& block);

}  // namespace wavefit::cpu
