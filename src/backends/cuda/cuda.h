// The CUDA back end. A build without nvcc has absent.cpp in its place.
#pragma once

#include "backends/gpu.h"

namespace wavefit::cuda {

// At least one; with none it refuses, and says why.
int device_count();

Gpu& device(int index);

}  // namespace wavefit::cuda
