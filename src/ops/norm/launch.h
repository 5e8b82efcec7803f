#pragma once

#include "backends/gpu.h"
#include "ops/norm/params.h"

namespace wavefit {

// A null `gpu` is the CPU. `next_weights` may be empty.
void run_rows(Gpu* gpu, const RowOperands& operands, wavefit_buffer next_weights,
              const Submission& submission);

namespace cpu {

void run_rows(const RowOperands& operands);

}  // namespace cpu

}  // namespace wavefit
