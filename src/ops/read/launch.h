// Reads memory and keeps nothing: the floor for an operation that reads as much.
#pragma once

#include "backends/gpu.h"
#include "ops/read/params.h"

namespace wavefit {

// A null `gpu` is the CPU.
void read_memory(Gpu* gpu, const ReadParams& params, const Submission& submission);

}  // namespace wavefit
