// The HIP back end. A build without clang has absent.cpp in its place.
#pragma once

#include "backends/gpu.h"

namespace wavefit::hip {

// At least one; with none it refuses, and says why.
int device_count();

Gpu& device(int index);

}  // namespace wavefit::hip
