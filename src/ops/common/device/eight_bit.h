// Rounds floats to an 8-bit format, with the hardware's help where it has any.
#pragma once

#include "formats/eight_bit.h"
#include "isa/isa.h"

namespace wavefit {

// Packs the results, behind one branch on the format.
template <int Count>
WF_DEVICE Words<Count / 4> round_to_8bit(const float (&values)[Count], const Format8& format) {
  Words<Count / 4> packed;
  const auto pack_pairs = [&](const auto& round_pair) {
    WF_UNROLL
    for (int i = 0; i < Count; i += 4) {
      packed[i / 4] =
          round_pair(values[i], values[i + 1]) | round_pair(values[i + 2], values[i + 3]) << 16;
    }
  };
  if constexpr (isa::kConvertsToFp8) {
    if (format.type == Type8::kE4m3fn) {
      pack_pairs([](float low, float high) { return isa::round_pair_to_fp8<true>(low, high); });
      return packed;
    }
    if (format.type == Type8::kE5m2) {
      pack_pairs([](float low, float high) { return isa::round_pair_to_fp8<false>(low, high); });
      return packed;
    }
  }
  if (format.type == Type8::kInt8) {
    pack_pairs([](float low, float high) { return round_to_int8(low) | round_to_int8(high) << 8; });
  } else {
    pack_pairs([&](float low, float high) {
      return round_to_fp8(low, format) | round_to_fp8(high, format) << 8;
    });
  }
  return packed;
}

}  // namespace wavefit
