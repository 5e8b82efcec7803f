// How code that the kernels share with the CPU reaches memory. backends/cpu/access.h is its twin.
#pragma once

#include "ops/common/device/elements.h"

namespace wavefit {

struct DeviceAccess {
  template <class T>
  WF_DEVICE static T load(const void* address) {
    return isa::load<T>(address);
  }

  template <class T>
  WF_DEVICE static void store(void* address, const T& value) {
    isa::store(address, value);
  }

  WF_DEVICE static void atomic_max(uint32_t* address, uint32_t value) {
    isa::atomic_max(address, value);
  }

  WF_DEVICE static float to_float(Fp16 value) { return isa::to_float(value); }

  template <class T>
  WF_DEVICE static T round_to(float value) {
    return wavefit::round_to<T>(value);
  }
};

}  // namespace wavefit
