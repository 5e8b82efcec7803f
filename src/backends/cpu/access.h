// How code that the CPU shares with the kernels reaches memory. device/access.h is the kernels'.
#pragma once

#include <atomic>
#include <cstring>

#include "backends/cpu/convert.h"

namespace wavefit::cpu {

struct Access {
  template <class T>
  static T load(const void* address) {
    T value;
    std::memcpy(&value, address, sizeof(T));
    return value;
  }

  template <class T>
  static void store(void* address, const T& value) {
    std::memcpy(address, &value, sizeof(T));
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): atomic_ref writes it.
  static void atomic_max(uint32_t* address, uint32_t value) {
    const std::atomic_ref<uint32_t> word(*address);
    uint32_t old = word.load();
    while (old < value && !word.compare_exchange_weak(old, value)) {
    }
  }

  static float to_float(Fp16 value) { return cpu::to_float(value); }

  template <class T>
  static T round_to(float value) {
    return cpu::round_to<T>(value);
  }
};

}  // namespace wavefit::cpu
