#pragma once

#include "ops/matmul/common/matmul.h"

namespace wavefit::cpu {

// `weight` is mma_a if that has 4 bits, and else null. Offsets must be in order.
void gemm(const ScaledMatmul& matmul, const QuantizedWeight* weight);

}  // namespace wavefit::cpu
