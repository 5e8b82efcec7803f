// How values are rounded to 4-bit codes, and scales to nested codes. Every back end shares this,
// so all of them write the same bytes.
#pragma once

#include <cfloat>
#include <cstdint>

#include "formats/bnb4.h"

namespace wavefit {

// Replaces a search with one comparison. [-1, 1] is cut into cells, each narrower than the gap
// between two thresholds, so a value's cell leaves only two codes to choose from.
struct RoundingTable {
  static constexpr int kLastCell = 30;  // cell c is centred on c / 15 - 1
  static constexpr int kSize = 32;

  float thresholds[kSize];
  uint32_t codes_below[kSize];  // for values up to and including the threshold
  uint32_t codes_above[kSize];
};

// FP4's table is for magnitudes, and this bit is added to it.
inline constexpr uint32_t kFp4SignBit = 8;

// The reciprocal of a subnormal scale overflows, so first the scale and its block grow by this.
inline constexpr float kSubnormalGain = 0x1p32F;

// Gives the multiplier for `values`, whose largest magnitude is `absmax`. It may scale them.
template <class Values>
WF_HOST_DEVICE float prepare_block(Values& values, int count, float absmax) {
  if (absmax < FLT_MIN) {
    WF_UNROLL
    for (int i = 0; i < count; ++i) values[i] *= kSubnormalGain;
    absmax *= kSubnormalGain;
  }
  return min(1.0F / absmax, FLT_MAX);  // the cap makes an all-zero block encode as zeros
}

// A scale that is not finite would spoil the mean, and so every block. Such scales are left out,
// and get this entry of the nested code, which is then stored as NaN. It is the one just below
// zero.
inline constexpr int kNanNestedCode = 126;

WF_HOST_DEVICE int nested_code_beside_nan(float scale, int nearest) {
  if (!is_finite(scale)) return kNanNestedCode;
  return nearest == kNanNestedCode ? kNanNestedCode + 1 : nearest;
}

// The index of the entry of a sorted 256-entry code that is nearest to `value`. Ties go to the
// even index.
template <class EntryAt>
WF_HOST_DEVICE int nearest_nested_code(float value, const EntryAt& entry_at) {
  int below = 0;
  WF_UNROLL
  for (int step = kNestedCodeSize / 2; step > 0; step /= 2) {
    if (entry_at(below + step) <= value) below += step;
  }
  below = min(below, kNestedCodeSize - 2);
  const float midpoint = (entry_at(below) + entry_at(below + 1)) * 0.5F;
  return value > midpoint || (value == midpoint && below % 2 == 1) ? below + 1 : below;
}

struct NestedCode {
  float values[kNestedCodeSize];
};

const RoundingTable& rounding_table(Code4 code);

// The code that quantising writes. Reading always uses the one stored with the weight.
const NestedCode& standard_nested_code();

}  // namespace wavefit
