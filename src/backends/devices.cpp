#include "backends/devices.h"

#include <atomic>

#include "backends/cuda/cuda.h"
#include "backends/hip/hip.h"
#include "core/error.h"

namespace wavefit {
namespace {

thread_local std::weak_ptr<Gpu> cpu_stand_in;

// Null if there is none. That is remembered, since throwing an StatusError is slow and may take a
// lock.
template <wavefit_device_type Type>
Gpu* first_gpu() {
  static std::atomic<bool> absent = false;
  try {
    return absent ? nullptr : find_gpu({Type, 0});
  } catch (const StatusError& error) {
    if (error.status() != WAVEFIT_UNAVAILABLE) throw;
    absent = true;
    return nullptr;
  }
}

}  // namespace

void stand_in_for_cpu(std::weak_ptr<Gpu> gpu) { cpu_stand_in = std::move(gpu); }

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
  if (device.type == WAVEFIT_CPU) return cpu_stand_in.lock().get();
  return device.type == WAVEFIT_CUDA ? &cuda::device(device.index) : &hip::device(device.index);
}

const Arch& arch_of(const Gpu* gpu) {
  static const Arch& cpu = find_arch("cpu", "the CPU's architecture");
  return gpu == nullptr ? cpu : gpu->arch();
}

const Arch& default_arch() {
  if (const auto simulator = cpu_stand_in.lock()) return simulator->arch();
  const Arch* chosen = arch_from_environment();
  for (const wavefit_device_type type : {WAVEFIT_CUDA, WAVEFIT_HIP}) {
    if (chosen != nullptr && chosen->device_type() != type) continue;
    try {
      const Gpu* gpu = type == WAVEFIT_CUDA ? first_gpu<WAVEFIT_CUDA>() : first_gpu<WAVEFIT_HIP>();
      if (gpu != nullptr) return gpu->arch();
    } catch (const StatusError&) {
      if (chosen == nullptr) throw;
    }
  }
  return chosen == nullptr ? arch_of(nullptr) : *chosen;
}

}  // namespace wavefit
