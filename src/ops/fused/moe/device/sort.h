// Gives each slot its row, by counting. A workgroup takes one expert and reads all the indices, so
// it needs no other workgroup and no atomics, and the rows are in the same order every time.
#pragma once

#include "ops/common/device/access.h"
#include "ops/common/device/warp.h"
#include "ops/fused/moe/routing.h"

namespace wavefit::moe {

struct Sort {
  using Params = SortParams;
  static constexpr int kMaxThreads = SortParams::kMaxThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    const int own = isa::workgroup_x();
    int earlier = 0;
    int matches = 0;
    visit_slots(p, [&](int /*slot*/, int expert) {
      earlier += static_cast<unsigned>(expert) < static_cast<unsigned>(own) ? 1 : 0;
      matches += expert == own ? 1 : 0;
    });

    const int lane = isa::thread_x() % kWarpSize;
    const int warp = isa::thread_x() / kWarpSize;
    const int through_lane = warp_scan(matches, [](int a, int b) { return a + b; });
    const Counts of_warp = {{warp_sum(earlier), through_lane}};
    if (lane == kWarpSize - 1) isa::store_shared(isa::shared_base() + 8 * warp, of_warp);
    isa::barrier();
    Counts other = {};
    if (lane < isa::thread_count() / kWarpSize)
      other = isa::load_shared<Counts>(isa::shared_base() + 8 * lane);
    int place = warp_sum(other[0] + (lane < warp ? other[1] : 0)) + through_lane - matches;
    if (isa::thread_x() == isa::thread_count() - 1) isa::store(p.ends + own, place + matches);

    if (matches == 0 && own > 0) return;
    visit_slots(p, [&](int slot, int expert) {
      if (expert == own) isa::store(p.places + slot, place++);
      if (expert == Routing::kNone && own == 0) isa::store(p.places + slot, expert);
    });
  }

 private:
  using Counts = Vector<int, 2>;

  template <class Visit>
  WF_DEVICE static void visit_slots(const Params& p, const Visit& visit) {
    constexpr int kTogether = 8;
    const int slots = p.routing.slots();
    const int step = isa::thread_count();
    WF_NO_UNROLL
    for (int first = isa::thread_x(); first < slots; first += kTogether * step) {
      int experts[kTogether];
      WF_UNROLL
      for (int i = 0; i < kTogether; ++i)
        experts[i] = p.routing.expert<DeviceAccess>(min(first + i * step, slots - 1));
      WF_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        if (first + i * step < slots) visit(first + i * step, experts[i]);
      }
    }
  }
};

}  // namespace wavefit::moe
