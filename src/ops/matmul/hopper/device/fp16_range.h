// Brings an NF4 or FP4 weight into fp16's range, by a power of two that the accumulators then undo.
#pragma once

#include "isa/hopper.h"
#include "ops/common/device/dequant.h"
#include "ops/common/device/packed_pairs.h"
#include "ops/common/device/warp.h"
#include "ops/matmul/common/device/largest_finite.h"
#include "ops/matmul/common/loop_weight.h"

namespace wavefit {

template <class T>
class Fp16Range {
 public:
  // It takes a word for each of the `warps` at `address`.
  WF_DEVICE Fp16Range(const ScaleMaxima& maxima, int address, int warps)
      : maxima_(maxima), address_(address), warps_(warps) {}

  [[nodiscard]] WF_DEVICE bool applies() const {
    return std::is_same_v<T, Fp16> && maxima_.count > 0;
  }

  // The workgroup's first warps call this, after the PDL wait.
  WF_DEVICE void share(const Weight4bit& weight) const {
    if (!applies()) return;
    const int thread = isa::thread_x();
    const float offset = bit_cast<float>(magnitude_bits(ScaleBounds::offset(weight)));
    const uint32_t largest =
        warp_max(largest_finite(maxima_.values, maxima_.count, thread, warps_ * kWarpSize));
    if (thread % kWarpSize == 0)
      isa::store_shared(address_ + thread / kWarpSize * 4, bit_cast<float>(largest) + offset);
  }

  // After a barrier with those. The largest scale comes to 2^13 or more, with room above it.
  [[nodiscard]] WF_DEVICE ScaleRange range() const {
    if (!applies()) return {1.0F};
    const auto own = isa::load_shared<uint32_t>(address_ + 4 * min(isa::fresh_lane(), warps_ - 1));
    return {bit_cast<float>(min(warp_max(own), 0x7F000000U)) * 0x1p-13F};
  }

 private:
  const ScaleMaxima& maxima_;
  int address_;
  int warps_;
};

}  // namespace wavefit
