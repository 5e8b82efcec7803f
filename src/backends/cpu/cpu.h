// The CPU back end. Its calls return when their work is done.
#pragma once

#include <string>

#include "core/operands8.h"
#include "core/scaled_product.h"
#include "core/weight_formats.h"
#include "layout/regions.h"
#include "plan/permutation.h"

namespace wavefit::cpu {

// Such as "CPU with AVX2".
const std::string& name();
int thread_count();

// `weight` is the left operand if that is a 4-bit one, and else null. Offsets must be in order.
void gemm(const ScaledProduct& product, const Weight4bit* weight);

void shuffle(const ShuffleOperands& operands);
void convert_to_fnuz(const FnuzOperands& operands);

// A nested weight needs `workspace` to hold a float for each block.
void quantize4(const Codec4Operands& operands, float* workspace);
void dequantize4(const Codec4Operands& operands);

void transpose(const Permutation& permutation, const TransposeOperands& operands);
void cast_transpose(const CastTransposeOperands& operands);
void quantize8(const Quantize8Operands& operands, const RegionGrid& grid);

void read_memory(const void* data, int64_t bytes);

}  // namespace wavefit::cpu
