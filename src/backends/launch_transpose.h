// Carries out the plans of the transposes and of 8-bit quantising on any GPU.
#pragma once

#include "backends/gpu.h"
#include "core/operands8.h"
#include "plan/quantize8.h"
#include "plan/transpose.h"

namespace wavefit {

void launch_transpose(Gpu& gpu, const TransposePlan& plan, const TransposeOperands& operands,
                      const Submission& submission);
void launch_cast_transpose(Gpu& gpu, const CastTransposePlan& plan,
                           const CastTransposeOperands& operands, const Submission& submission);
void launch_quantize8(Gpu& gpu, const Quantize8Plan& plan, const Quantize8Operands& operands,
                      void* workspace, const Submission& submission);

}  // namespace wavefit
