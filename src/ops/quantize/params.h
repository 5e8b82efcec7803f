// What the host passes to the kernels that quantise and dequantise.
#pragma once

#include "core/matrix.h"
#include "formats/bnb4_rounding.h"
#include "formats/eight_bit.h"
#include "ops/common/float_matrices.h"
#include "ops/common/regions.h"
#include "ops/common/tiles.h"

namespace wavefit {

// A contiguous tensor and its quantised form.
struct Codec4Operands {
  void* dense;
  FloatType type;
  Weight4bit weight;
};

// Scales for the rows that the caller gives, in place of measured ones.
struct StaticScales {
  const float* data;  // null if there are none
  bool per_row;       // else all rows share one

  // Large values saturate, but a row that is not finite must stay so, and only its scale can.
  WF_HOST_DEVICE static float of_row(float given, float amax) {
    return is_finite(amax) ? given : bit_cast<float>(0x7FC00000U);
  }
};

struct Quantize8Operands {
  FloatMatrices a;
  Scaling scaling;
  uint8_t* out;
  float* scales;
  StaticScales static_scales;
};

// A workgroup quantises one block of the largest size at a time.
struct QuantizeTile {
  static constexpr int kThreads = 256;
  static constexpr int kThreadElements = kMaxBlockSize / kThreads;
  static constexpr int kSharedBytes = 544;
};

// Each warp compresses one group of scales at a time.
struct NestScalesTile {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kSharedBytes = 4 * kNestedCodeSize + 16 * kWarps;
};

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
  StaticScales static_scales;
};

}  // namespace wavefit
