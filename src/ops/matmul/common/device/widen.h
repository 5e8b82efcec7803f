#pragma once

#include "isa/isa.h"

namespace wavefit {

// Four FP8 elements as fp16. An e5m2 is an fp16's high byte. An e4m3 keeps its exponent's bits,
// which scales it by 2^-8.
template <MatrixType Type>
WF_DEVICE Words<2> widen(uint32_t bytes) {
  uint32_t high = bytes;
  uint32_t low = 0;
  if constexpr (Type == MatrixType::kFp8) {
    constexpr uint32_t kTops = 0x80808080U;
    // Only NaN's magnitude carries, and the carry fills its exponent.
    const uint32_t magnitudes = bytes & ~kTops;
    const uint32_t marked = magnitudes | ((magnitudes + 0x01010101U) & kTops);
    high = (bytes & kTops) | (marked >> 1 & ~kTops);
    low = bytes << 7 & kTops;
  }
  return {{isa::permute_bytes(low, high, 0x5140), isa::permute_bytes(low, high, 0x7362)}};
}

}  // namespace wavefit
