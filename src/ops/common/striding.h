#pragma once

#include "backends/plan.h"
#include "ops/common/tiles.h"

namespace wavefit {

// For a kernel whose threads take `items` in turn.
inline Launch striding_launch(const char* kernel, int64_t items) {
  constexpr int64_t kMostWorkgroups = 1 << 20;
  const int64_t workgroups = clamp(ceil_div(items, kStridingThreads), 1, kMostWorkgroups);
  return {kernel, {static_cast<int>(workgroups)}, {kStridingThreads}};
}

}  // namespace wavefit
