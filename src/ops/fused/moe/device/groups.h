// Divides each expert's slots into groups of `Tokens`. Every workgroup does so for itself, in
// shared memory, and all get the same groups in the same order.
#pragma once

#include "isa/hopper.h"
#include "ops/common/device/device_math.h"
#include "ops/fused/moe/device/slot_list.h"
#include "ops/fused/moe/hopper_params.h"

namespace wavefit::moe {

struct SlotGroup {
  int expert;
  int first;  // among the expert's slots
  int slots;
};

template <int Tokens>
class SlotGroups {
 public:
  WF_DEVICE SlotGroups(const Routing& routing, int address)
      : map_{address, routing.slots(), routing.experts} {}

  // The whole workgroup calls these three in turn, and passes a barrier after each.
  WF_DEVICE void clear() const {
    WF_NO_UNROLL
    for (int expert = isa::thread_x(); expert < map_.experts; expert += ExpertTile::kThreads)
      isa::store_shared(map_.slot_count(expert), 0);
  }

  WF_DEVICE void read(const Routing& routing) const {
    WF_NO_UNROLL
    for (int slot = isa::thread_x(); slot < map_.slots; slot += ExpertTile::kThreads) {
      const int expert = routing.expert<DeviceMath>(slot);
      isa::store_shared(map_.expert(slot), expert);
      if (expert >= 0) isa::increment_shared(map_.slot_count(expert));
    }
  }

  WF_DEVICE void divide() const {
    const int lane = isa::thread_x();
    if (lane >= kWarpSize) return;
    int count = 0;
    WF_UNROLL_BY(4)
    for (int expert = lane; expert < map_.experts; expert += kWarpSize)
      count += ceil_div<unsigned>(slots_of(expert), Tokens);
    const int end = warp_scan(count, [](int a, int b) { return a + b; });
    if (lane == kWarpSize - 1) isa::store_shared(map_.group_count(), end);
    WF_NO_UNROLL
    for (int expert = lane, group = end - count; group < end; expert += kWarpSize) {
      const int slots = slots_of(expert);
      WF_NO_UNROLL
      for (int first = 0; first < slots; first += Tokens)
        isa::store_shared(map_.group(group++), expert << 16 | first);
    }
  }

  [[nodiscard]] WF_DEVICE int count() const { return isa::load_shared<int>(map_.group_count()); }

  [[nodiscard]] WF_DEVICE SlotGroup operator[](int index) const {
    const int both = isa::load_shared<int>(map_.group(index));
    const int expert = both >> 16;
    const int first = both & 0xFFFF;
    return {expert, first, min(slots_of(expert) - first, Tokens)};
  }

  // A warp writes them to shared memory, in 16 bits each.
  WF_DEVICE void list(const SlotGroup& group, int lane, int address) const {
    list_slots<ExpertTile::kMaxSlots>(
        lane, map_.slots, group.expert,
        [&](int slot) { return isa::load_shared<int>(map_.expert(slot)); },
        [&](int place, int slot) {
          if (static_cast<unsigned>(place - group.first) < Tokens)
            isa::store_shared(address + 2 * (place - group.first), static_cast<uint16_t>(slot));
        });
    isa::warp_barrier();
  }

 private:
  [[nodiscard]] WF_DEVICE int slots_of(int expert) const {
    return isa::load_shared<int>(map_.slot_count(expert));
  }

  GroupMap map_;
};

}  // namespace wavefit::moe
