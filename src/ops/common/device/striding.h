// For grid-stride kernels whose threads each copy a vector at a time.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/common/device/unaligned.h"
#include "ops/common/tiles.h"

namespace wavefit {

// A whole kernel: a grid-stride loop over the indices below `count`.
template <class Visit>
WF_DEVICE void stride_over(int64_t count, const Visit& visit) {
  // In the other order, PDL would crowd the next kernel onto the units that become free first.
  isa::pdl_wait();
  isa::pdl_launch_dependents();
  const int64_t step = int64_t{isa::grid_x()} * kStridingThreads;
  WF_NO_UNROLL
  for (int64_t i = int64_t{isa::workgroup_x()} * kStridingThreads + isa::thread_x(); i < count;
       i += step) {
    visit(i);
  }
}

// Sixteen bytes from `byte` onwards, of a row of `length` elements of one or two bytes. What lies
// past its end is zero.
WF_DEVICE Words<4> read_row_vector(const uint8_t* row, int64_t stride, int64_t length,
                                   int element_bytes, int64_t byte) {
  // Aligned vectors reach beyond the elements wanted, so a row's two ends go the slow way.
  if (stride == 1 && byte > 0 && byte + 32 <= length * element_bytes) {
    Window<1, true> window;
    window.load<false>(row + byte, 16, {});
    return window[0];
  }
  if (element_bytes == 2)
    return gather_vector(reinterpret_cast<const uint16_t*>(row), stride, byte / 2, length);
  Words<4> vector = {};
  WF_NO_UNROLL
  for (int64_t i = byte; i < byte + 16; i += 4) {
    uint32_t word = 0;
    WF_UNROLL
    for (int j = 0; j < 4; ++j)
      word |= uint32_t{isa::load_if<uint8_t>(i + j < length, row + (i + j) * stride)} << 8 * j;
    vector = {{vector[1], vector[2], vector[3], word}};
  }
  return vector;
}

}  // namespace wavefit
