#pragma once

#include <cstdint>

namespace wavefit {

// The addresses from an operand's first byte to its last.
struct Footprint {
  const char* name;
  uintptr_t begin = 0;
  uintptr_t end = 0;
};

}  // namespace wavefit
