// Dynamic tile scheduling. After its first work tile, a worker takes each next one from a counter
// in the workspace. So tiles of unequal cost even out, and none waits for a unit that another
// kernel holds.
#pragma once

#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

// The scheduler warp has one. In a cluster, the first workgroup's passes each index to the other's.
class TileCounter {
 public:
  // One thread calls this, before the kernel's first barrier.
  WF_DEVICE static void init(int base) {
    isa::init_barrier(base + HopperShape::kNearTileEnd, 1);
    isa::init_barrier(base + HopperShape::kIndexBarrier, 1);
  }

  // Until the producer is near the last work tile's end.
  WF_DEVICE void wait(int base) {
    isa::wait_for_phase(base + HopperShape::kNearTileEnd, parities_ & 1);
    parities_ ^= 1;
  }

  // Call this or else wait(), once after each work tile.
  WF_DEVICE int next(const HopperParams& p, int base, int workers) {
    const int barrier = base + HopperShape::kIndexBarrier;
    const int message = base + HopperShape::kIndex;
    const int parity = parities_ >> 1;
    parities_ ^= 2;
    wait(base);
    if (cluster_rank(p.shape) != 0) {
      if (isa::elected()) {
        isa::arrive_expecting(barrier, 16);
        isa::arrive_at(0, barrier);
      }
      isa::wait_for_phase(barrier, parity);
      return isa::uniform(isa::load_shared<int>(message));
    }
    int index = 0;
    if (isa::fresh_lane() == 0) index = workers + isa::atomic_increment(p.tile_counter);
    index = isa::uniform(index);
    if (p.shape.cluster > 1) {
      isa::wait_for_phase(barrier, parity);  // until the other is ready for it
      if (isa::elected())
        isa::store_async(isa::address_in(1, message), Vector<int32_t, 4>{{index}},
                         isa::address_in(1, barrier));
    }
    return index;
  }

 private:
  int parities_ = 0;  // of the two barriers
};

}  // namespace wavefit
