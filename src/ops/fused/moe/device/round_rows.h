// Rounds each row to 8 bits under one scale, and stores it in place or at each of its slots' rows.
// A workgroup holds a row in its registers, so it is read once.
#pragma once

#include "ops/common/device/eight_bit.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/warp.h"
#include "ops/fused/moe/round_params.h"

namespace wavefit::moe {

template <class T>
struct RoundRows {
  using Params = RoundParams;
  static constexpr int kMaxThreads = RoundParams::kMaxThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    const int64_t row = isa::workgroup_x();
    if (p.used_rows != nullptr && row >= isa::load<int32_t>(p.used_rows)) return;
    Words<4> held[kVectors];
    WF_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      held[i] = isa::load_if<Words<4>>(
          column_of(i) < p.columns, static_cast<const T*>(p.from) + row * p.columns + column_of(i));
    }
    uint32_t amax = 0;
    WF_UNROLL
    for (int i = 0; i < kVectors * kVector; ++i)
      amax = max(amax, magnitude_bits(element_of<T>(held[i / kVector], i % kVector)));
    const float least = scale_for(bit_cast<float>(largest(amax)), p.format);
    const float scale = least < FLT_MIN ? FLT_MIN : least;  // or its reciprocal could overflow
    const float factor = 1 / scale;
    Words<2> rounded[kVectors];
    WF_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      float values[kVector];
      WF_UNROLL
      for (int j = 0; j < kVector; ++j) values[j] = element_of<T>(held[i], j) * factor;
      rounded[i] = round_to_8bit(values, p.format);
    }
    WF_NO_UNROLL
    for (int64_t slot = row * p.top; slot < (row + 1) * p.top; ++slot) {
      const int64_t place = p.places == nullptr ? slot : isa::load<int32_t>(p.places + slot);
      if (place < 0) continue;
      if (isa::thread_x() == 0) isa::store(p.scales + place, scale);
      WF_UNROLL
      for (int i = 0; i < kVectors; ++i)
        isa::store_if(column_of(i) < p.columns, p.out + place * p.columns + column_of(i),
                      rounded[i]);
    }
  }

 private:
  static constexpr int kVector = RoundParams::kVector;
  static constexpr int kVectors = RoundParams::kThreadElements / kVector;

  WF_DEVICE static int column_of(int vector) {
    return (vector * isa::thread_count() + isa::thread_x()) * kVector;
  }

  WF_DEVICE static uint32_t largest(uint32_t own) {
    const int lane = isa::thread_x() % kWarpSize;
    own = warp_max(own);
    if (lane == 0) isa::store_shared(isa::shared_base() + isa::thread_x() / kWarpSize * 4, own);
    isa::barrier();
    const int warp = min(lane, isa::thread_count() / kWarpSize - 1);
    return warp_max(isa::load_shared<uint32_t>(isa::shared_base() + 4 * warp));
  }
};

}  // namespace wavefit::moe
