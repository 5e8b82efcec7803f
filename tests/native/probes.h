// What the host passes to the kernels that test the simulator.
#pragma once

#include <cstdint>

namespace wavefit {

struct ProbeParams {
  const uint8_t* in;
  uint8_t* out;
  int argument;
};

}  // namespace wavefit
