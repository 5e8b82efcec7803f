// An architecture is a row of facts. Planners ask for the fact, never for the name.
#pragma once

#include <string_view>

#include "wavefit/wavefit.h"

namespace wavefit {

struct Arch {
  const char* name;
  wavefit_device_type device_type;
  int compute_units;            // of its best-known card; a real device gives its own
  int shared_bytes;             // the most for one workgroup
  double bytes_per_us;          // of a plain read from memory
  bool has_mma = false;         // mma.sync, ldmatrix and cp.async
  bool has_wgmma = false;       // and the tensor copy engine
  bool launches_early = false;  // a kernel may start while the one before it ends

  [[nodiscard]] bool is_gpu() const { return device_type != WAVEFIT_CPU; }
  bool operator==(const Arch&) const = default;
};

// `source` says, in a refusal, where the name came from.
const Arch& find_arch(std::string_view name, std::string_view source);

// The row for a CUDA compute capability, or the nearest that asks no more of it.
const Arch& cuda_arch(int major, int minor);

// The row that WAVEFIT_ARCH names, or null.
const Arch* arch_from_environment();

// The facts to plan with on a real device: its own row, or the one that WAVEFIT_ARCH puts in its
// place, with the device's own counts.
Arch arch_for_device(const Arch& native, int compute_units, int shared_bytes);

}  // namespace wavefit
