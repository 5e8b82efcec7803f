// Puts a weight into another stored form. A null `gpu` is the CPU.
#pragma once

#include "backends/gpu.h"
#include "ops/convert/params.h"

namespace wavefit {

void shuffle(Gpu* gpu, const ShuffleOperands& operands, const Submission& submission);
void convert_to_fnuz(Gpu* gpu, const FnuzOperands& operands, const Submission& submission);

}  // namespace wavefit
