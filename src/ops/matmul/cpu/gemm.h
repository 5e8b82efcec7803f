#pragma once

#include "ops/matmul/common/matmul.h"

namespace wavefit::cpu {

// `weight` is the left operand if that is a 4-bit one, and else null. Offsets must be in order.
void gemm(const ScaledMatmul& matmul, const Weight4bit* weight);

}  // namespace wavefit::cpu
