#pragma once

#include "isa/isa.h"

namespace wavefit {

// silu(gate) * up.
WF_DEVICE float swiglu(float gate, float up) {
  return gate * isa::reciprocal(1.0F + isa::exp2(-kLog2E * gate)) * up;
}

}  // namespace wavefit
