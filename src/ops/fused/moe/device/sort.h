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
    p.routing.wide_indices ? place<uint64_t>(p) : place<uint32_t>(p);
    WF_NO_UNROLL
    for (int slot = isa::workgroup_x() * isa::thread_count() + isa::thread_x();
         slot < p.routing.slots(); slot += isa::grid_x() * isa::thread_count()) {
      if (p.routing.expert<DeviceAccess>(slot) < 0)
        isa::store(p.places + slot, int{Routing::kNone});
    }
  }

 private:
  using Counts = Vector<int, 2>;
  static constexpr int kTogether = 8;

  // As an unsigned Index, a negative one is past every expert.
  template <class Index>
  WF_DEVICE static void place(const Params& p) {
    const auto own = static_cast<Index>(isa::workgroup_x());
    const int turns = ceil_div(p.routing.slots(), kTogether * isa::thread_count());
    // A thread's turns are up to 32 runs, and it reads again only those that have a match.
    const int run_turns = ceil_div(turns, 32);
    int earlier = 0;
    int matches = 0;
    uint32_t marks = 0;
    WF_NO_UNROLL
    for (int run = 0; run * run_turns < turns; ++run) {
      const int before = matches;
      visit_slots<Index>(p, run, run_turns, [&](int /*slot*/, Index expert) {
        earlier += expert < own ? 1 : 0;
        matches += expert == own ? 1 : 0;
      });
      marks |= (matches > before ? 1U : 0U) << run;
    }

    int row = first_row(earlier, matches);
    if (isa::thread_x() == isa::thread_count() - 1) isa::store(p.ends + own, row + matches);
    WF_NO_UNROLL
    for (; marks != 0; marks &= marks - 1) {
      visit_slots<Index>(p, lowest_bit(marks), run_turns, [&](int slot, Index expert) {
        if (expert == own) isa::store(p.places + slot, row++);
      });
    }
  }

  // Of this thread's matches: after all of earlier experts' slots, and earlier threads' matches.
  WF_DEVICE static int first_row(int earlier, int matches) {
    const int lane = isa::thread_x() % kWarpSize;
    const int warp = isa::thread_x() / kWarpSize;
    const int through_lane = warp_scan(matches, [](int a, int b) { return a + b; });
    const Counts of_warp = {{warp_sum(earlier), through_lane}};
    if (lane == kWarpSize - 1) isa::store_shared(isa::shared_base() + 8 * warp, of_warp);
    isa::barrier();
    Counts other = {};
    if (lane < isa::thread_count() / kWarpSize)
      other = isa::load_shared<Counts>(isa::shared_base() + 8 * lane);
    return warp_sum(other[0] + (lane < warp ? other[1] : 0)) + through_lane - matches;
  }

  // From a float's exponent.
  WF_DEVICE static int lowest_bit(uint32_t bits) {
    return (bit_cast<int>(static_cast<float>(bits & (0 - bits))) >> 23) - 127;
  }

  template <class Index, class Visit>
  WF_DEVICE static void visit_slots(const Params& p, int run, int run_turns, const Visit& visit) {
    const int slots = p.routing.slots();
    const int lane = isa::thread_x() % kWarpSize;
    WF_NO_UNROLL
    for (int turn = run * run_turns; turn < (run + 1) * run_turns; ++turn) {
      const int first = kTogether * (turn * isa::thread_count() + isa::thread_x() - lane) + lane;
      const Index* indices = static_cast<const Index*>(p.routing.indices) + first;
      Index experts[kTogether];
      WF_UNROLL
      for (int i = 0; i < kTogether; ++i)
        experts[i] =
            i * kWarpSize < slots - first ? isa::load<Index>(indices + i * kWarpSize) : ~Index{0};
      WF_UNROLL
      for (int i = 0; i < kTogether; ++i) visit(first + i * kWarpSize, experts[i]);
    }
  }
};

}  // namespace wavefit::moe
