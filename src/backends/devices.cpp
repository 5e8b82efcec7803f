#include "backends/devices.h"

#include "backends/cuda/cuda.h"
#include "backends/hip/hip.h"
#include "core/refusal.h"

namespace wavefit {
namespace {

thread_local Gpu* cpu_stand_in = nullptr;

}  // namespace

void stand_in_for_cpu(Gpu* gpu) { cpu_stand_in = gpu; }

int device_count(int32_t type) {
  if (type == WAVEFIT_CPU) return 1;
  if (type == WAVEFIT_CUDA) return cuda::device_count();
  if (type == WAVEFIT_HIP) return hip::device_count();
  refuse("the device type is ", type, ", but must be WAVEFIT_CPU, WAVEFIT_CUDA or WAVEFIT_HIP");
}

Gpu* find_gpu(wavefit_device device) {
  const int count = device_count(device.type);
  if (device.index < 0 || device.index >= count) {
    refuse("the device index is ", device.index, ", but must be from 0 to ", count - 1);
  }
  if (device.type == WAVEFIT_CPU) return cpu_stand_in;
  return device.type == WAVEFIT_CUDA ? &cuda::device(device.index) : &hip::device(device.index);
}

const Arch& arch_of(const Gpu* gpu) {
  static const Arch& cpu = find_arch("cpu", "the CPU's architecture");
  return gpu == nullptr ? cpu : gpu->arch();
}

const Arch& default_arch() {
  if (cpu_stand_in != nullptr) return cpu_stand_in->arch();
  const Arch* chosen = arch_from_environment();
  for (const wavefit_device_type type : {WAVEFIT_CUDA, WAVEFIT_HIP}) {
    if (chosen != nullptr && chosen->device_type() != type) continue;
    try {
      return find_gpu({type, 0})->arch();
    } catch (const Refusal& refusal) {
      if (chosen == nullptr && refusal.status() != WAVEFIT_UNAVAILABLE) throw;
    }
  }
  return chosen == nullptr ? arch_of(nullptr) : *chosen;
}

}  // namespace wavefit
