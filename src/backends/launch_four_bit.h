// Carries out the plans of the 4-bit operations on any GPU.
#pragma once

#include "backends/gpu.h"
#include "core/operands.h"
#include "kernels/gemm4/params.h"
#include "plan/gemm4.h"

namespace wavefit {

// `workspace` is aligned, and as large as the plan asks.
void launch_gemm4(Gpu& gpu, const Gemm4Plan& plan, const Gemm4Operands& operands,
                  const Gemm4Experts& experts, bool vector_activations, void* workspace,
                  const Submission& submission);
void launch_quantize4(Gpu& gpu, const Plan& plan, const Codec4Operands& operands, void* workspace,
                      const Submission& submission);
void launch_dequantize4(Gpu& gpu, const Plan& plan, const Codec4Operands& operands,
                        const Submission& submission);

}  // namespace wavefit
