#include "plan/arch.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/refusal.h"

namespace wavefit {
namespace {

constexpr int kKiB = 1024;

// Only sm_90's bandwidth is measured. The others are about 90% of the card's data sheet.
// clang-format off
constexpr Arch kArchs[] = {
    {.name = "cpu", .device_type = WAVEFIT_CPU, .compute_units = 1, .shared_bytes = 0,
     .bytes_per_us = 0},
    {.name = "sm_80", .device_type = WAVEFIT_CUDA, .compute_units = 108, .shared_bytes = 163 * kKiB,
     .bytes_per_us = 1.8e6, .has_mma = true},
    {.name = "sm_86", .device_type = WAVEFIT_CUDA, .compute_units = 82, .shared_bytes = 99 * kKiB,
     .bytes_per_us = 0.85e6, .has_mma = true},
    {.name = "sm_89", .device_type = WAVEFIT_CUDA, .compute_units = 128, .shared_bytes = 99 * kKiB,
     .bytes_per_us = 0.9e6, .has_mma = true},
    {.name = "sm_90", .device_type = WAVEFIT_CUDA, .compute_units = 132, .shared_bytes = 227 * kKiB,
     .bytes_per_us = 3.2e6, .has_mma = true, .has_wgmma = true, .launches_early = true},
    {.name = "sm_100", .device_type = WAVEFIT_CUDA, .compute_units = 148, .shared_bytes = 227 * kKiB,
     .bytes_per_us = 7.0e6, .has_mma = true, .launches_early = true},
    {.name = "sm_120", .device_type = WAVEFIT_CUDA, .compute_units = 170, .shared_bytes = 99 * kKiB,
     .bytes_per_us = 1.6e6, .has_mma = true, .launches_early = true},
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
    if (arch.device_type == WAVEFIT_CUDA && std::stoi(arch.name + 3) <= capability) nearest = &arch;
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
  if (arch.device_type != native.device_type || (arch.has_wgmma && !native.has_wgmma) ||
      (arch.launches_early && !native.launches_early)) {
    refuse("WAVEFIT_ARCH is '", arch.name, "', whose kernels cannot run on this ", native.name,
           " device");
  }
  arch.compute_units = compute_units;
  arch.shared_bytes = std::min(arch.shared_bytes, shared_bytes);
  arch.bytes_per_us = native.bytes_per_us;
  return arch;
}

}  // namespace wavefit
