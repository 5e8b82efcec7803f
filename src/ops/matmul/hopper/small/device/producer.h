// The small kernel's pipeline, and the warps that fill it.
//
// The workgroups of a cluster that share an operand's tile take its K blocks in turn, and multicast
// each. A stage is free once the consumers of every workgroup in its row and column of the cluster
// have released it. The consumers also announce each stage's bytes, since no producer has every
// turn.
#pragma once

#include "formats/preshuffle.h"
#include "isa/hopper.h"
#include "ops/matmul/hopper/small/params.h"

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
    isa::init_barrier(full_barrier(base, stage), 1);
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
    refills_ = signals || announces ? shape.k_blocks - shape.stages : 0;
    barriers_ = isa::address_in(signals || announces ? x + y * cluster_m : 0,
                                announces ? full_barrier(base, 0) : empty_barrier(base, 0));
    bytes_ = announces ? shape.mma_a.bytes + shape.mma_b.bytes : 0;
  }

  // Does nothing for K block -1.
  WF_DEVICE void release(int stage, int k_block) const {
    isa::arrive_expecting_if(static_cast<unsigned>(k_block) < static_cast<unsigned>(refills_),
                             barriers_ + 8 * stage, bytes_);
  }

 private:
  int refills_;
  int barriers_;
  int bytes_;
};

template <bool IsA, bool MnMajor, bool MayBeCells>
class SmallProducer {
 public:
  WF_DEVICE SmallProducer(const SmallParams& p, int base)
      : shape_(p.shape),
        operand_(IsA ? p.shape.mma_a : p.shape.mma_b),
        map_(IsA ? p.a_map : p.b_map),
        base_(base),
        stage_(IsA ? isa::y_in_cluster() : isa::x_in_cluster()) {
    const int row = (IsA ? isa::workgroup_x() : isa::workgroup_y()) * operand_.tile_rows;
    const int batch = isa::workgroup_z() * operand_.batch_step;
    const int k = stage_ * shape_.block_k;
    coords_ = MnMajor ? isa::TmaCoords{row, k, batch} : isa::TmaCoords{k, row, batch};
    if (in_cells())
      coords_ = {0, batch + row / preshuffle::kCellRows, k / preshuffle::kVectorBytes};
  }

  // One thread calls this.
  WF_DEVICE void run() {
    if (operand_.sharers == 1) return load<false>(0);
    const int first_rank = IsA ? isa::x_in_cluster() : isa::y_in_cluster() * operand_.sharers;
    load<true>(static_cast<uint16_t>(operand_.sharer_ranks << first_rank));
  }

 private:
  [[nodiscard]] WF_DEVICE bool in_cells() const { return MayBeCells && operand_.in_cells; }

  template <bool Multicast>
  WF_DEVICE void load(uint16_t ranks) {
    const int turns = Multicast ? operand_.sharers : 1;
    const int k_step = turns * shape_.block_k;
    const isa::TmaCoords step = in_cells() ? isa::TmaCoords{0, 0, k_step / preshuffle::kVectorBytes}
                                : MnMajor  ? isa::TmaCoords{0, k_step}
                                           : isa::TmaCoords{k_step, 0};
    const uint64_t policy = isa::cache_policy(operand_.read_once);
    int parity = 1;
    WF_NO_UNROLL
    for (int k_block = stage_; k_block < shape_.k_blocks; k_block += turns) {
      int address = base_ + operand_.offset + stage_ * shape_.stage_bytes;
      const int barrier = full_barrier(base_, stage_);
      if (k_block >= shape_.stages) isa::wait_for_phase(empty_barrier(base_, stage_), parity);
      isa::TmaCoords box = coords_;
      int boxes = MnMajor ? operand_.boxes : 1;
      WF_NO_UNROLL
      do {
        if constexpr (Multicast) {
          isa::tma_load_multicast(address, map_, box, barrier, policy, ranks);
        } else {
          isa::tma_load(address, map_, box, barrier, policy);
        }
        address += operand_.box_bytes();
        box.element += operand_.row_bytes >> 1;
      } while (--boxes > 0);
      coords_ = {coords_.element + step.element, coords_.row + step.row,
                 coords_.batch + step.batch};
      stage_ += turns;
      if (stage_ < shape_.stages) continue;
      stage_ -= shape_.stages;
      parity ^= 1;
    }
    // Other workgroups signal this one, so it must outlast the last release.
    const unsigned last = shape_.k_blocks - 1;
    if (IsA && last >= static_cast<unsigned>(shape_.stages))
      isa::wait_for_phase(empty_barrier(base_, static_cast<int>(last % shape_.stages)),
                          static_cast<int>(last / shape_.stages + 1) % 2);
  }

  const SmallShape& shape_;
  const SmallOperand& operand_;
  const TensorMap& map_;
  int base_;
  int stage_;
  isa::TmaCoords coords_;
};

}  // namespace wavefit
