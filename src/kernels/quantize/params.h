// What the host passes to the kernels that quantise and dequantise.
#pragma once

#include "core/operands.h"
#include "layout/eight_bit.h"
#include "layout/four_bit_rounding.h"
#include "layout/regions.h"

namespace wavefit {

// Of the scales that are finite.
struct ScaleSum {
  double sum;
  double count;
};

// Nested scales are made in two launches, since they need the mean of all the exact ones.
struct ExactScales {
  float* absmax;   // the weight's own if it is plain, else in the workspace
  ScaleSum* sums;  // one for each workgroup of the first launch; null if plain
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

struct Quantize8Params {
  ByteRange in;
  uint8_t* out;
  float* scales;
  uint32_t* maxima;  // what the measuring pass leaves for the rounding one
  RegionGrid grid;
  Format8 format;
  Quantize8Pass pass;
  int64_t first_region;  // of this launch
};

}  // namespace wavefit
