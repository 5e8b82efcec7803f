// What the host passes to the kernel that rounds rows for 8-bit experts.
#pragma once

#include "formats/eight_bit.h"

namespace wavefit::moe {

struct RoundParams {
  static constexpr int kMaxThreads = 1024;
  static constexpr int kVector = 8;
  static constexpr int kThreadElements = 32;

  const void* from;  // contiguous 16-bit rows, of whole and aligned vectors
  uint8_t* out;
  float* scales;
  const int32_t* used_rows;  // or null, if all are
  const int32_t* places;     // of each row's `top` copies; or null, if it has one, in its own place
  int top;
  int columns;
  Format8 format;
};

}  // namespace wavefit::moe
