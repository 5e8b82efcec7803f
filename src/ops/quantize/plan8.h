// Plans quantising to 8 bits.
#pragma once

#include "core/floats.h"
#include "formats/eight_bit.h"
#include "ops/common/regions.h"
#include "tuning/explanation.h"

namespace wavefit {

struct Quantize8Problem {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  FloatType type;
  Scaling scaling;
  bool is_static = false;  // the rows' scales are given
};

// With one scale for the tensor, the regions are only shares of the work, and on a GPU the
// workspace holds the largest magnitude of each.
struct Quantize8Plan : Plan {
  RegionGrid grid{};
};

Quantize8Plan plan_quantize8(const Quantize8Problem& problem, const Arch& arch);
Explanation explain_quantize8(const Quantize8Problem& problem, const Arch& arch);

}  // namespace wavefit
