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

// For a kernel that strides along y over those of its `rows` that the grid has no room for.
inline Extent striding_grid(int grid_x, int64_t rows, int threads, const Arch& arch) {
  const int64_t room = min(arch.max_workgroups(threads) / grid_x, kMaxGridY);
  return {grid_x, static_cast<int>(min(rows, room))};
}

}  // namespace wavefit
