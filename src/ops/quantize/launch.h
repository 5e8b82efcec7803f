// Carries out the plans that quantise and dequantise. A null `gpu` is the CPU.
#pragma once

#include "backends/gpu.h"
#include "ops/quantize/params.h"
#include "ops/quantize/plan4.h"
#include "ops/quantize/plan8.h"

namespace wavefit {

void quantize4(Gpu* gpu, const Plan& plan, const Codec4Operands& operands, void* workspace,
               const Submission& submission);
void dequantize4(Gpu* gpu, const Plan& plan, const Codec4Operands& operands,
                 const Submission& submission);
void quantize8(Gpu* gpu, const Quantize8Plan& plan, const Quantize8Operands& operands,
               void* workspace, const Submission& submission);

namespace cpu {

// A nested weight needs `workspace` to hold a float for each block.
void quantize4(const Codec4Operands& operands, float* workspace);
void dequantize4(const Codec4Operands& operands);
void quantize8(const Quantize8Operands& operands, const RegionGrid& grid);

}  // namespace cpu

}  // namespace wavefit
