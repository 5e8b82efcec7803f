#include "arch/arch.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/error.h"

namespace wavefit {
namespace {

constexpr int kKiB = 1024;

// AMD's dispatch packet counts threads in 32 bits.
constexpr int64_t kAmdThreads = (int64_t{1} << 32) - 1;

// Only sm_90's bandwidth is measured. The others are about 90% of the data sheet's. MMA rates are
// the data sheets', but estimates on sm_90 and sm_100, where mma.sync falls short of those.
// AMD's cache speed is that of MI300X's Infinity Cache, which has 17 TB/s.
// clang-format off
constexpr Arch kArchs[] = {
    {.name = "cpu", .target = {}},
    {.name = "sm_80", .target = kAmpere, .compute_units = 108, .shared_bytes = 163 * kKiB,
     .bytes_per_us = 1.8e6, .unit_flops_per_us = 2.9e6},
    {.name = "sm_86", .target = kAmpere, .compute_units = 82, .shared_bytes = 99 * kKiB,
     .bytes_per_us = 0.85e6, .unit_flops_per_us = 0.87e6},
    {.name = "sm_89", .target = kAmpere, .compute_units = 128, .shared_bytes = 99 * kKiB,
     .bytes_per_us = 0.9e6, .unit_flops_per_us = 1.3e6, .has_fp8_mma = true},
    {.name = "sm_90", .target = kAmpere, .compute_units = 132, .shared_bytes = 227 * kKiB,
     .bytes_per_us = 3.2e6, .unit_flops_per_us = 4.6e6, .has_wgmma = true, .has_pdl = true},
    {.name = "sm_100", .target = kAmpere, .compute_units = 148, .shared_bytes = 227 * kKiB,
     .bytes_per_us = 7.0e6, .unit_flops_per_us = 4.0e6, .has_pdl = true},
    {.name = "sm_120", .target = kAmpere, .compute_units = 170, .shared_bytes = 99 * kKiB,
     .bytes_per_us = 1.6e6, .unit_flops_per_us = 1.2e6, .has_fp8_mma = true, .has_pdl = true},
    {.name = "gfx942", .target = kCdna3, .compute_units = 304, .shared_bytes = 64 * kKiB,
     .bytes_per_us = 4.8e6, .unit_flops_per_us = 4.3e6, .cache_speed = 3.5,
     .l1_bytes_per_us = 0.134e6, .bus_bits = 8192,
     .chiplets = 8, .max_threads = kAmdThreads, .resonates = true},
    {.name = "gfx950", .target = kCdna4, .compute_units = 256, .shared_bytes = 160 * kKiB,
     .bytes_per_us = 7.2e6, .unit_flops_per_us = 9.8e6, .cache_speed = 3.5,
     .l1_bytes_per_us = 0.154e6, .bus_bits = 8192,
     .chiplets = 8, .max_threads = kAmdThreads, .resonates = true},
    // RDNA's units are pairs of compute units, as HIP counts them.
    {.name = "gfx1100", .target = kRdna3, .compute_units = 48, .shared_bytes = 64 * kKiB,
     .bytes_per_us = 0.86e6, .unit_flops_per_us = 2.6e6, .cache_speed = 3.5,
     .l1_bytes_per_us = 0.64e6, .bus_bits = 384,
     .shared_multiple = 2, .max_threads = kAmdThreads, .resonates = true},
    {.name = "gfx1201", .target = kRdna4, .compute_units = 32, .shared_bytes = 64 * kKiB,
     .bytes_per_us = 0.58e6, .unit_flops_per_us = 6.1e6, .cache_speed = 3.5,
     .l1_bytes_per_us = 0.76e6, .bus_bits = 256,
     .shared_multiple = 2, .max_threads = kAmdThreads, .resonates = true},
};
// clang-format on

}  // namespace

const Arch& find_arch(std::string_view name, std::string_view source) {
  std::string known;
  for (const Arch& arch : kArchs) {
    if (arch.name == name) return arch;
    known += concat(known.empty() ? "" : ", ", arch.name);
  }
  refuse(source, " is '", name, "', but the known architectures are ", known);
}

const Arch& cuda_arch(int major, int minor) {
  const int capability = 10 * major + minor;
  if (capability < 80) {
    fail(WAVEFIT_UNAVAILABLE, "this GPU is sm_", capability, ", but wavefit needs sm_80 or later");
  }
  const Arch* nearest = nullptr;
  for (const Arch& arch : kArchs) {
    if (arch.target.has_mma() && std::stoi(arch.name + 3) <= capability) nearest = &arch;
  }
  return *nearest;
}

const Arch* arch_from_environment() {
  const char* name = std::getenv("WAVEFIT_ARCH");
  return name == nullptr || *name == '\0' ? nullptr : &find_arch(name, "WAVEFIT_ARCH");
}

Arch arch_for_device(const Arch& native, int compute_units, int shared_bytes) {
  const Arch* chosen = arch_from_environment();
  Arch arch = chosen == nullptr ? native : *chosen;
  if (arch.target != native.target || (arch.has_wgmma && !native.has_wgmma) ||
      (arch.has_pdl && !native.has_pdl)) {
    refuse("WAVEFIT_ARCH is '", arch.name, "', whose kernels cannot run on this ", native.name,
           " device");
  }
  arch.compute_units = compute_units;
  arch.shared_bytes = std::min(arch.shared_bytes, shared_bytes);
  arch.bytes_per_us = native.bytes_per_us;
  arch.unit_flops_per_us = native.unit_flops_per_us;
  return arch;
}

}  // namespace wavefit
