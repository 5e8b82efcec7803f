#pragma once

#include "isa/isa.h"

namespace wavefit {

// The largest finite one of a thread's share of `count` non-negative floats, as bits.
WF_DEVICE uint32_t largest_finite(const float* values, int64_t count, int thread, int threads) {
  constexpr int kInFlight = 8;
  uint32_t largest = 0;
  WF_NO_UNROLL
  for (int64_t first = thread; first < count; first += kInFlight * threads) {
    WF_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const auto value = isa::load<float>(values + min(first + i * threads, count - 1));
      if (is_finite(value)) largest = max(largest, magnitude_bits(value));
    }
  }
  return largest;
}

}  // namespace wavefit
