// Finds the back end of a device. Each is loaded on first use.
#pragma once

#include <memory>

#include "backends/gpu.h"

namespace wavefit {

// At least one; a back end with no device refuses, and says why.
int device_count(int32_t type);

// This thread's calls on CPU memory go to `gpu` from now on, for as long as that exists.
void stand_in_for_cpu(std::weak_ptr<Gpu> gpu);

// Null for the CPU, unless something stands in for it.
Gpu* find_gpu(wavefit_device device);

const Arch& arch_of(const Gpu* gpu);

// That of the simulator in use, else the first GPU's, else what WAVEFIT_ARCH names, else the CPU's.
const Arch& default_arch();

}  // namespace wavefit
