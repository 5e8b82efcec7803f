// A quantised weight, as the router hands it to a main loop.
#pragma once

#include "formats/quantized_weight.h"

namespace wavefit {

// Floats on the device whose largest, plus any nested offset, bounds an NF4 or FP4 weight's scales.
struct ScaleMaxima {
  const float* values = nullptr;
  int count = 0;
};

struct LoopWeight : QuantizedWeight {
  ScaleMaxima maxima;  // if the loop is to bring the weight into fp16's range
};

}  // namespace wavefit
