#pragma once

#include <cstdint>

#include "core/annotations.h"

namespace wavefit {

// Chips of one family share their instructions, and the way that shared memory serves a wave.
enum class Family : uint8_t { kCpu, kNvidia, kCdna3, kCdna4, kRdna3, kRdna4 };

WF_HOST_DEVICE constexpr bool is_cdna(Family family) {
  return family == Family::kCdna3 || family == Family::kCdna4;
}

WF_HOST_DEVICE constexpr bool is_rdna(Family family) {
  return family == Family::kRdna3 || family == Family::kRdna4;
}

}  // namespace wavefit
