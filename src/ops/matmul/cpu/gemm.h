#pragma once

#include "ops/matmul/common/matmul.h"

namespace wavefit::cpu {

// `weight` is mma_a if that has 4 bits, and else null. Offsets must be in order.
void gemm(const ScaledMatmul& matmul, const QuantizedWeight* weight);

// With a ragged N, and an mma_a that is 8-bit or of `type_of_a`, whatever the type of mma_b.
void mixed_gemm(const ScaledMatmul& matmul, FloatType type_of_a);

}  // namespace wavefit::cpu
