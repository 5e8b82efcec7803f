// Reductions over a warp. Every lane gets the result, and the order is fixed.
#pragma once

#include "isa/isa.h"

namespace wavefit {

template <class T>
WF_DEVICE T warp_sum(T value) {
  WF_UNROLL
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) value += isa::shuffle_xor(value, mask);
  return value;
}

// The maximum over each run of `lanes` lanes, a power of two.
WF_DEVICE uint32_t warp_max(uint32_t value, int lanes = kWarpSize) {
  WF_UNROLL
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask < lanes) value = max(value, isa::shuffle_xor(value, mask));
  }
  return value;
}

// Each lane gets its own value combined with those of the lanes before it.
template <class T, class Combine>
WF_DEVICE T warp_scan(T value, const Combine& combine) {
  // Or each round's mask and source lane would hold registers all through a caller's loop.
  const int lane = isa::opaque(isa::thread_x()) % kWarpSize;
  WF_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T before = isa::shuffle(value, max(lane - distance, 0));
    if (lane >= distance) value = combine(before, value);
  }
  return value;
}

// Combines one value from each of a workgroup's `Warps` warps, through that many at `scratch`.
template <int Warps, class T, class Combine>
WF_DEVICE T across_warps(T value, int scratch, const Combine& combine) {
  constexpr int kSize = sizeof(T);
  if (isa::thread_x() % kWarpSize == 0)
    isa::store_shared(scratch + isa::thread_x() / kWarpSize * kSize, value);
  isa::barrier();
  T total = {};
  WF_UNROLL
  for (int warp = 0; warp < Warps; ++warp)
    total = combine(total, isa::load_shared<T>(scratch + kSize * warp));
  return total;
}

template <int Warps>
WF_DEVICE double workgroup_sum(double value, int scratch) {
  return across_warps<Warps>(warp_sum(value), scratch, [](double a, double b) { return a + b; });
}

template <int Warps>
WF_DEVICE uint32_t workgroup_max(uint32_t value, int scratch) {
  return across_warps<Warps>(warp_max(value), scratch,
                             [](uint32_t a, uint32_t b) { return max(a, b); });
}

}  // namespace wavefit
