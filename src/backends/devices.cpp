#include "backends/devices.h"

#include "backends/cuda/cuda.h"
#include "core/refusal.h"

namespace wavefit {

int device_count(int32_t type) {
  if (type == WAVEFIT_CPU) return 1;
  if (type == WAVEFIT_CUDA) return cuda::device_count();
  refuse("the device type is ", type, ", but must be WAVEFIT_CPU or WAVEFIT_CUDA");
}

Gpu* find_gpu(wavefit_device device) {
  const int count = device_count(device.type);
  if (device.index < 0 || device.index >= count) {
    refuse("the device index is ", device.index, ", but must be from 0 to ", count - 1);
  }
  return device.type == WAVEFIT_CUDA ? &cuda::device(device.index) : nullptr;
}

const Arch& arch_of(const Gpu* gpu) {
  static const Arch& cpu = find_arch("cpu", "the CPU's architecture");
  return gpu == nullptr ? cpu : gpu->arch();
}

const Arch& default_arch() {
  const Arch* chosen = arch_from_environment();
  if (chosen == nullptr || chosen->device_type == WAVEFIT_CUDA) {
    try {
      return find_gpu({WAVEFIT_CUDA, 0})->arch();
    } catch (const Refusal& refusal) {
      if (chosen == nullptr && refusal.status() != WAVEFIT_UNAVAILABLE) throw;
    }
  }
  return chosen == nullptr ? arch_of(nullptr) : *chosen;
}

}  // namespace wavefit
