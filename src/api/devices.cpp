#include "backends/devices.h"

#include "api/boundary.h"
#include "api/tensors.h"
#include "backends/cpu/cpu.h"
#include "ops/read/launch.h"

using namespace wavefit;

wavefit_status wavefit_device_count(wavefit_device_type type, int32_t* count) {
  return guarded([&] {
    required(count, "count") = 0;
    *count = device_count(type);
  });
}

wavefit_status wavefit_describe_device(wavefit_device device, wavefit_device_info* info) {
  return guarded([&] {
    const size_t bytes = known_bytes(info, "info");
    const Gpu* gpu = find_gpu(device);
    const Arch& arch = arch_of(gpu);
    const wavefit_device_info found = {
        .struct_size = info->struct_size,
        .name = (gpu == nullptr ? cpu::name() : gpu->name()).c_str(),
        .arch = arch.name,
        .compute_units = gpu == nullptr ? cpu::thread_count() : arch.compute_units,
        .shared_bytes = arch.shared_bytes};
    std::memcpy(info, &found, bytes);
  });
}

wavefit_status wavefit_init(wavefit_device device) {
  return guarded([&] {
    if (Gpu* gpu = find_gpu(device)) gpu->load_kernels();
  });
}

wavefit_status wavefit_read_memory(wavefit_device device, wavefit_buffer memory, void* stream) {
  return guarded([&] {
    Gpu* gpu = find_gpu(device);
    if (memory.bytes > size_t{1} << 40)
      refuse("memory has ", memory.bytes, " bytes, but the limit is 2^40");
    const size_t skipped = -reinterpret_cast<uintptr_t>(memory.data) % 16;
    if (memory.bytes < skipped + 16) return;
    const char* data = &required(static_cast<const char*>(memory.data), "memory.data") + skipped;
    const auto vectors = static_cast<int64_t>((memory.bytes - skipped) / 16);
    const Footprint read = footprint(data, 16 * vectors, "memory");
    read_memory(gpu, {data, vectors}, {stream, {&read, 1}, {}});
  });
}
