// Finds an expert's slots among those of few tokens.
#pragma once

#include "ops/common/device/warp.h"

namespace wavefit::moe {

// A warp calls take(place, slot) for each slot that `expert_of` gives to `expert`, in the same
// order every time. The last lane gets their count. A lane marks its own in one word.
template <int MaxSlots, int Lanes = kWarpSize, class ExpertOf, class Take>
WF_DEVICE int list_slots(int lane, int slots, int expert, const ExpertOf& expert_of,
                         const Take& take) {
  using Marks = std::conditional_t<MaxSlots <= 32 * kWarpSize, uint32_t, uint64_t>;
  static_assert(MaxSlots <= 8 * sizeof(Marks) * kWarpSize);
  // In a wave of 64, the masks of more loads would not fit the scalar registers.
  constexpr int kTogether = Lanes == 64 ? 4 : 8;
  Marks marks = 0;
  int count = 0;
  WF_NO_UNROLL
  for (int first = 0; first * kWarpSize < slots; first += kTogether) {
    uint32_t own = 0;
    WF_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const int slot = (first + i) * kWarpSize + lane;
      const int found = expert_of(min(slot, slots - 1)) == expert && slot < slots ? 1 : 0;
      own |= found << i;
      count += found;
    }
    marks |= Marks{own} << first;
  }
  const int end = warp_scan(count, [](int a, int b) { return a + b; });
  WF_NO_UNROLL
  for (int slot = lane, place = end - count; marks != 0; marks >>= 1, slot += kWarpSize) {
    if (marks % 2 != 0) take(place++, slot);
  }
  return end;
}

}  // namespace wavefit::moe
