// Finds an expert's slots among those of few tokens.
#pragma once

#include "ops/common/device/warp.h"

namespace wavefit::moe {

// A warp calls take(place, slot) for each slot that `expert_of` gives to `expert`, in the same
// order every time. The last lane gets their count.
template <class ExpertOf, class Take>
WF_DEVICE int list_slots(int lane, int slots, int expert, const ExpertOf& expert_of,
                         const Take& take) {
  constexpr int kTogether = 8;
  uint32_t marks = 0;
  int count = 0;
  WF_NO_UNROLL
  for (int first = 0; first * kWarpSize < slots; first += kTogether) {
    WF_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const int slot = (first + i) * kWarpSize + lane;
      const int found = expert_of(min(slot, slots - 1)) == expert && slot < slots ? 1 : 0;
      marks |= static_cast<uint32_t>(found) << (first + i);
      count += found;
    }
  }
  const int end = warp_scan(count, [](int a, int b) { return a + b; });
  WF_NO_UNROLL
  for (int slot = lane, place = end - count; marks != 0; marks >>= 1, slot += kWarpSize) {
    if (marks % 2 != 0) take(place++, slot);
  }
  return end;
}

}  // namespace wavefit::moe
