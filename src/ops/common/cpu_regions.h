// Walks the regions of a float tensor on the CPU's threads.
#pragma once

#include <atomic>
#include "backends/cpu/convert.h"
#include "backends/cpu/threads.h"
#include "ops/common/float_matrices.h"
#include "ops/common/regions.h"

namespace wavefit::cpu {

inline constexpr int64_t kTaskElements = 16384;

// Calls function(offset, value) for each element of a region.
template <class Function>
void for_each_element(const FloatMatrices& matrices, const Region& region,
                      const Function& function) {
  with_type(matrices.type, [&]<class T>(T) {
    const auto* elements = reinterpret_cast<const T*>(matrices.bytes.begin);
    for (int row = 0; row < region.rows; ++row) {
      const int64_t first = region.offset + row * matrices.columns;
      for (int64_t i = first; i < first + region.columns; ++i) function(i, to_float(elements[i]));
    }
  });
}

inline float amax_of(const FloatMatrices& matrices, const Region& region) {
  return with_type(matrices.type, [&]<class T>(T) {
    const T* elements = reinterpret_cast<const T*>(matrices.bytes.begin) + region.offset;
    float amax = 0.0F;
    for (int row = 0; row < region.rows; ++row)
      amax = largest_magnitude(elements + row * matrices.columns, region.columns, amax);
    return amax;
  });
}

template <class Task>
void for_each_share(const FloatMatrices& matrices, const Task& task) {
  const int64_t count = matrices.elements();
  run_tasks(ceil_div(count, kTaskElements), [&](int64_t i) {
    task(Region{i * kTaskElements, 1, min(count - i * kTaskElements, kTaskElements)});
  });
}

inline float amax_of(const FloatMatrices& matrices) {
  std::atomic<uint32_t> amax = 0;
  for_each_share(matrices, [&](const Region& share) {
    const uint32_t own = magnitude_bits(amax_of(matrices, share));
    uint32_t known = amax;
    while (known < own && !amax.compare_exchange_weak(known, own)) {
    }
  });
  return bit_cast<float>(amax.load());
}

}  // namespace wavefit::cpu
