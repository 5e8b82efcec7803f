// What planners know of an architecture. They test a property, never the name.
#pragma once

#include <string_view>

#include "arch/target.h"
#include "wavefit/wavefit.h"

namespace wavefit {

struct Arch {
  const char* name = "";
  Target target;
  int compute_units = 1;         // of its best-known card; a real device gives its own
  int shared_bytes = 0;          // the limit for one workgroup
  double bytes_per_us = 0;       // of a plain read from memory
  double unit_flops_per_us = 0;  // of one unit's mma.sync, MFMA or WMMA on 16-bit types
  double cache_speed = 2;        // of the last cache, as a multiple of memory's
  double l1_bytes_per_us = 0;    // of one unit, on AMD
  int bus_bits = 0;              // of the memory that has that rate, where a device tells its own
  int chiplets = 1;              // that take workgroups in turn, each with its own L2
  int shared_multiple = 1;       // a unit has this many times `shared_bytes`
  int64_t max_threads = 0;       // in one launch, if that has a limit of its own
  bool has_wgmma = false;        // and TMA
  bool has_fp8_mma = false;      // its mma.sync takes FP8 at full rate
  bool has_pdl = false;          // programmatic dependent launch
  bool resonates = false;        // large grids that are a multiple of 256 may run slowly

  [[nodiscard]] wavefit_device_type device_type() const {
    if (!is_gpu()) return WAVEFIT_CPU;
    return target.has_mma() ? WAVEFIT_CUDA : WAVEFIT_HIP;
  }
  [[nodiscard]] int64_t max_workgroups(int threads) const {
    return max_threads > 0 ? max_threads / threads : (int64_t{1} << 31) - 1;
  }
  // A unit can draw more than its share from memory while others idle.
  [[nodiscard]] double unit_bytes_per_us() const { return 1.5 * bytes_per_us / compute_units; }
  [[nodiscard]] bool is_gpu() const { return target.unit != MatrixUnit::kNone; }
  bool operator==(const Arch&) const = default;
};

// `source` says, in an error, where the name came from.
const Arch& find_arch(std::string_view name, std::string_view source);

// The row for a CUDA compute capability, or the nearest below it.
const Arch& cuda_arch(int major, int minor);

// The row that WAVEFIT_ARCH names, or null.
const Arch* arch_from_environment();

// The row to plan with on a real device: its own or WAVEFIT_ARCH's, with the device's counts.
Arch arch_for_device(const Arch& native, int compute_units, int shared_bytes);

}  // namespace wavefit
