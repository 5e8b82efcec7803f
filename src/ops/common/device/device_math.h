#pragma once

#include "ops/common/device/access.h"

namespace wavefit {

// Adds what the activations need.
struct DeviceMath : DeviceAccess {
  WF_DEVICE static float exp2(float value) { return isa::exp2(value); }
  WF_DEVICE static float reciprocal(float value) { return isa::reciprocal(value); }
};

}  // namespace wavefit
