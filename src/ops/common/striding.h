#pragma once

#include "backends/plan.h"
#include "ops/common/tiles.h"

namespace wavefit {

// For a grid-stride loop over `items`.
inline Launch striding_launch(const char* kernel, int64_t items) {
  constexpr int64_t kMaxWorkgroups = 1 << 20;
  const int64_t workgroups = clamp(ceil_div(items, kStridingThreads), 1, kMaxWorkgroups);
  return {kernel, {static_cast<int>(workgroups)}, {kStridingThreads}};
}

}  // namespace wavefit
