// The small kernel's pipeline, and the warps that fill it.
//
// The workgroups of a cluster that share an operand's tile take its stages in turn, and multicast
// each. A stage is free once the consumers of every workgroup in its row and column of the cluster
// have released it. The consumers also announce each stage's bytes, since no producer has every
// turn.
#pragma once

#include "formats/preshuffle.h"
#include "ops/common/device/pipeline_state.h"
#include "ops/matmul/hopper/small/device/schedule.h"

namespace wavefit {

WF_DEVICE int full_barrier(int base, int stage) {
  return base + SmallShape::kFullBarriers + 8 * stage;
}

WF_DEVICE int empty_barrier(int base, int stage) {
  return base + SmallShape::kEmptyBarriers + 8 * stage;
}

// A warp initialises one barrier at a time, so all the consumers share the work.
WF_DEVICE void init_small_barriers(const SmallShape& shape, int base, int warp) {
  if (!isa::elected()) return;
  WF_NO_UNROLL
  for (int stage = warp; stage < shape.stages; stage += 4 * shape.warpgroups) {
    isa::init_barrier(full_barrier(base, stage), 1 + shape.codes.team_warps);
    isa::init_barrier(empty_barrier(base, stage),
                      shape.warpgroups * (shape.mma_a.sharers + shape.mma_b.sharers - 1));
    isa::arrive_expecting(full_barrier(base, stage), shape.mma_a.bytes + shape.mma_b.bytes);
  }
  isa::publish_to_async_units();
}

// A consumer thread's part in releasing stages, which is one instruction. Some threads of each
// warpgroup signal the workgroups that fill the stage, and one of all announces its next bytes.
class StageReleaser {
 public:
  WF_DEVICE StageReleaser(const SmallShape& shape, int base) {
    const unsigned thread = isa::thread_x() % 128U;
    const int turn = static_cast<int>(thread % kWarpSize);
    const unsigned warp = thread / kWarpSize;
    const int cluster_m = shape.mma_b.sharers;
    const int x = warp == 1 ? turn : isa::x_in_cluster();
    const int y = warp == 0 ? turn : isa::y_in_cluster();
    const bool announces = isa::thread_x() == 2 * kWarpSize;
    const bool signals = warp == 0 ? y < shape.mma_a.sharers
                                   : warp == 1 && x < cluster_m && x != isa::x_in_cluster();
    // A stage that is not filled again is not released.
    refills_ = signals || announces ? own_tiles(shape) * shape.tile_stages - shape.stages : 0;
    barriers_ = isa::address_in(signals || announces ? x + y * cluster_m : 0,
                                announces ? full_barrier(base, 0) : empty_barrier(base, 0));
    bytes_ = isa::pinned(announces ? shape.mma_a.bytes + shape.mma_b.bytes : 0);
  }

  // Does nothing for stage -1.
  WF_DEVICE void release(int stage) {
    isa::arrive_expecting_if(stage >= 0 && refills_ > 0, barriers_ + 8 * stage, bytes_);
    refills_ -= stage >= 0 ? 1 : 0;
  }

 private:
  int refills_;
  int barriers_;
  int bytes_;
};

template <bool IsA, bool MnMajor, int ElementBytes>
class SmallProducer {
 public:
  WF_DEVICE SmallProducer(const SmallParams& p, int base)
      : p_(p),
        operand_(IsA ? p.shape.mma_a : p.shape.mma_b),
        base_(base),
        stage_(IsA ? isa::y_in_cluster() : isa::x_in_cluster()) {}

  // One thread calls this, before the PDL wait.
  WF_DEVICE void run() {
    if (operand_.sharers == 1) return load<false>(0);
    const int first_rank = IsA ? isa::x_in_cluster() : isa::y_in_cluster() * operand_.sharers;
    load<true>(static_cast<uint16_t>(operand_.sharer_ranks << first_rank));
  }

 private:
  [[nodiscard]] WF_DEVICE bool in_cells() const { return ElementBytes == 1 && operand_.in_cells; }

  [[nodiscard]] WF_DEVICE isa::TmaCoords coords_of(unsigned row, unsigned k, int batch) const {
    const auto own = [](unsigned value) { return static_cast<int>(value); };
    if (in_cells())
      return {0, batch + own(row / preshuffle::kCellRows), own(k / preshuffle::kVectorBytes)};
    return MnMajor ? isa::TmaCoords{own(row), own(k), batch}
                   : isa::TmaCoords{own(k), own(row), batch};
  }

  // A small product's stages are all started at once, so each instruction of this loop shows.
  template <bool Multicast>
  WF_DEVICE void load(uint16_t ranks) {
    const SmallShape& shape = p_.shape;
    const TensorMap& map = IsA ? p_.a_map : p_.b_map;
    const int turns = Multicast ? operand_.sharers : 1;
    const uint64_t policy = isa::cache_policy(operand_.read_once);
    const isa::TmaCoords step = coords_of(0, turns * shape.stage_k(), 0);
    int in_tile = stage_;
    int rounds = 0;  // through the stages
    WF_NO_UNROLL
    for (int index = 0; index < own_tiles(shape); ++index, in_tile -= shape.tile_stages) {
      const SmallOrigin tile = SmallOrigin::of(p_, index);
      isa::TmaCoords coords = coords_of(IsA ? tile.row : tile.column, in_tile * shape.stage_k(),
                                        tile.batch * operand_.batch_step);
      isa::pdl_wait();
      WF_NO_UNROLL
      for (; in_tile < shape.tile_stages; in_tile += turns) {
        int address = base_ + operand_.offset + stage_ * shape.stage_bytes;
        const int barrier = full_barrier(base_, stage_);
        if (rounds > 0) isa::wait_for_phase(empty_barrier(base_, stage_), ~rounds & 1);
        isa::TmaCoords box = coords;
        int boxes = operand_.boxes;
        WF_NO_UNROLL
        do {
          if constexpr (Multicast) {
            isa::tma_load_multicast(address, map, box, barrier, policy, ranks);
          } else {
            isa::tma_load(address, map, box, barrier, policy);
          }
          address += operand_.box_pitch;
          box.element += operand_.row_bytes >> (ElementBytes - 1);
        } while (--boxes > 0);
        coords = {coords.element + step.element, coords.row + step.row, coords.batch + step.batch};
        stage_ += turns;
        if (stage_ < shape.stages) continue;
        stage_ -= shape.stages;
        ++rounds;
      }
    }
    // Other workgroups signal this one, so it must outlast the last release.
    const unsigned last = own_tiles(shape) * shape.tile_stages - 1;
    if (!IsA && last >= static_cast<unsigned>(shape.stages))
      isa::wait_for_phase(empty_barrier(base_, static_cast<int>(last % shape.stages)),
                          static_cast<int>(last / shape.stages + 1) % 2);
  }

  const SmallParams& p_;
  const SmallOperand& operand_;
  int base_;
  int stage_;
};

}  // namespace wavefit
