// What the host passes to the kernels that quantise and dequantise 4-bit weights.
#pragma once

#include "core/operands.h"
#include "layout/four_bit_rounding.h"

namespace wavefit {

// Nested scales are made in two launches, since they need the mean of all the exact ones.
struct ExactScales {
  float* absmax;  // the weight's own if it is plain, else in the workspace
  double* sums;   // one for each workgroup of the first launch; null if plain
  int sum_count;
};

struct Quantize4Params : Codec4Operands {
  ExactScales exact;
  RoundingTable rounding;
};

struct NestScalesParams {
  Weight4bit weight;
  ExactScales exact;
  NestedCode code;
};

struct Dequantize4Params : Codec4Operands {
  Codebook codebook;
};

}  // namespace wavefit
