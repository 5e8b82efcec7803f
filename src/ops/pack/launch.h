// A null `gpu` is the CPU.
#pragma once

#include "backends/gpu.h"
#include "ops/pack/tasks.h"

namespace wavefit {

void pack(Gpu* gpu, const PackSource& source, const PackedWeight& to, const Submission& submission);
void unpack(Gpu* gpu, const Unpack& task, const Submission& submission);
void dequantize_packed(Gpu* gpu, const DequantizePacked& task, const Submission& submission);

}  // namespace wavefit
