// Slots of shared memory that producers fill and consumers empty, in turn.
#pragma once

#include "isa/hopper.h"
#include "ops/common/device/pipeline_state.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

// One thread's place in a ring. Each slot has a barrier for "full" and one for "empty".
class Ring {
 public:
  WF_DEVICE Ring(int barriers, int data, int slots, int slot_bytes)
      : barriers_(barriers), data_(data), slots_(slots), slot_bytes_(slot_bytes) {}

  // One warp calls this.
  WF_DEVICE void init(int producers, int consumers) const {
    const int slot = isa::thread_x() % kWarpSize;
    if (slot >= slots_) return;
    isa::init_barrier(barriers_ + 16 * slot, producers);
    isa::init_barrier(barriers_ + 16 * slot + 8, consumers);
    isa::publish_to_async_units();
  }

  [[nodiscard]] WF_DEVICE int slot() const { return data_ + state_.stage * slot_bytes_; }
  [[nodiscard]] WF_DEVICE int full() const { return barriers_ + 16 * state_.stage; }
  [[nodiscard]] WF_DEVICE int empty() const { return full() + 8; }

  [[nodiscard]] WF_DEVICE bool is_full() const {
    return isa::phase_has_ended(full(), state_.parity);
  }
  WF_DEVICE void wait_until_full() const { isa::wait_for_phase(full(), state_.parity); }
  WF_DEVICE void wait_until_empty() const { isa::wait_for_phase(empty(), state_.parity ^ 1); }

  WF_DEVICE void advance() { state_.advance(slots_); }

  // Another workgroup's consumers signal into this one's memory, so it must outlast them.
  WF_DEVICE void wait_until_all_empty() {
    WF_NO_UNROLL
    for (int i = 0; i < slots_; ++i, advance()) wait_until_empty();
  }

 private:
  int barriers_;
  int data_;
  int slots_;
  int slot_bytes_;
  PipelineState state_;
};

WF_DEVICE Ring left_ring(const HopperShape& shape, int base) {
  return {base + HopperShape::kLeftBarriers, base + HopperShape::kLeftRing, shape.mma_a.slots,
          shape.mma_a.slot_bytes};
}

WF_DEVICE Ring right_ring(const HopperShape& shape, int base) {
  return {base + HopperShape::kRightBarriers, base + shape.right_ring(), shape.mma_b.slots,
          shape.mma_b.slot_bytes};
}

// Says, for a whole warp, that it has finished with a slot.
WF_DEVICE void release(int empty_barrier) {
  isa::warp_barrier();
  if (isa::thread_x() % kWarpSize == 0) isa::arrive(empty_barrier);
}

// The barriers of the slots that the tensor cores may still be reading.
struct Held {
  int mma_a = 0;
  int mma_b = 0;
  int lane;
  int first_sharer;  // the ranks in the cluster of those that fill the right ring
  unsigned sharers;

  // Lane r signals to workgroup r.
  WF_DEVICE void release(bool left_too) const {
    if (left_too && lane == 0) isa::arrive(mma_a);
    if (static_cast<unsigned>(lane - first_sharer) < sharers) isa::arrive_at(lane, mma_b);
  }
};

}  // namespace wavefit
