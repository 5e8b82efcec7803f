// The codebooks of kernels that round a code's values to 16 bits before they multiply.
#pragma once

#include "formats/bnb4.h"
#include "ops/matmul/common/params.h"

namespace wavefit {

// NF4 is not symmetric, so its values' rounding errors have a mean, which inputs of one sign would
// add up along K. Here one or two values that are nearly ties round the other way, and cancel it.
Codebook rounded_codebook(Code4 code, FloatType type);

// The same for Hopper's loops, which also round the scales. Stretched, FP4's values are exact, and
// NF4's lose a third less. Gives the factor on the scales that makes up for it.
float stretch_codebook(GemmParams& params);

}  // namespace wavefit
