// Launches the kernels that prepare a main loop's operands.
#pragma once

#include "backends/gpu.h"
#include "ops/matmul/common/params.h"
#include "ops/matmul/common/plan.h"

namespace wavefit {

// Gives the copy, as an operand.
MatrixStack repack(Gpu& gpu, const Step& step, const OperandForm& form, const MatrixStack& operand,
                   int rows, int k, void* workspace, const Submission& submission);

// Puts host bytes, a multiple of 8, on the device in stream order. It neither allocates nor waits.
void upload(Gpu& gpu, std::span<const std::byte> bytes, void* to, const Submission& submission);

}  // namespace wavefit
