// What the host passes to the kernel that only reads memory.
#pragma once

#include <cstdint>

namespace wavefit {

struct ReadParams {
  const void* data;  // on 16 bytes
  int64_t vectors;   // of 16 bytes
};

}  // namespace wavefit
