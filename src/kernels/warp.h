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

// A float's magnitude as an integer. These order like the floats, with NaN above all, so a maximum
// of them keeps a NaN.
WF_DEVICE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7FFFFFFFU; }

// The maximum over each run of `lanes` lanes, a power of two.
WF_DEVICE uint32_t warp_max(uint32_t value, int lanes = kWarpSize) {
  WF_UNROLL
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask >= lanes) break;
    value = greater(value, isa::shuffle_xor(value, mask));
  }
  return value;
}

// The sum over a workgroup of `Warps` warps, which needs that many doubles of shared memory.
template <int Warps>
WF_DEVICE double workgroup_sum(double value, int scratch) {
  value = warp_sum(value);
  if (isa::thread_x() % kWarpSize == 0)
    isa::store_shared(scratch + isa::thread_x() / kWarpSize * 8, value);
  isa::barrier();
  double total = 0.0;
  WF_UNROLL
  for (int warp = 0; warp < Warps; ++warp) total += isa::load_shared<double>(scratch + 8 * warp);
  return total;
}

}  // namespace wavefit
