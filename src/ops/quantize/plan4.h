// Plans the quantising and dequantising of 4-bit weights.
#pragma once

#include "core/floats.h"
#include "tuning/explanation.h"

namespace wavefit {

struct Codec4Problem {
  int64_t count;
  int block_size;
  FloatType type;
  bool nested;
};

// A nested weight's workspace holds a ScaleSum for each workgroup, then a float for each block.
Plan plan_quantize4(const Codec4Problem& problem, const Arch& arch);
Plan plan_dequantize4(const Codec4Problem& problem, const Arch& arch);

Explanation explain_quantize4(const Codec4Problem& problem, const Arch& arch);
Explanation explain_dequantize4(const Codec4Problem& problem, const Arch& arch);

}  // namespace wavefit
