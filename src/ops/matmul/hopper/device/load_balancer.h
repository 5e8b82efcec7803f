// Assigns grouped tiles of unequal cost to the least loaded workers.
#pragma once

#include "isa/hopper.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

// Every worker computes the whole assignment, so they agree with no counter in memory to clear
// before a launch. Each lane of the warp keeps a few workers' loads.
class LoadBalancer {
 public:
  static constexpr int kNone = INT32_MAX;

  // Gives one tile each, from `index` up to `end`, to the workers that are about the least loaded.
  // Moves `index` on, and returns the tile that `worker` got.
  WF_DEVICE int assign(int& index, int end, int cost, int worker, int workers) {
    const int lane = isa::thread_x() % kWarpSize;
    int least = kNone;
    WF_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize + lane < workers) least = min(least, loads_[i]);
    }
    least = isa::min_in_warp(least);
    int own = kNone;
    WF_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const bool exists = i * kWarpSize + lane < workers;
      if (exists) loads_[i] -= least;
      const bool ready = exists && loads_[i] <= cost / 4;
      const uint32_t all_ready = isa::ballot(ready);
      const int tile = index + isa::count_bits(all_ready & ((1U << lane) - 1));
      if (ready && tile < end) {
        loads_[i] += cost;
        if (i * kWarpSize + lane == worker) own = tile;
      }
      index = min(index + isa::count_bits(all_ready), end);
    }
    return isa::min_in_warp(own);
  }

 private:
  static constexpr int kPerLane = HopperShape::kMaxBalanced / kWarpSize;

  int loads_[kPerLane] = {};
};

}  // namespace wavefit
