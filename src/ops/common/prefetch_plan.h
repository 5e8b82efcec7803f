#pragma once

#include "arch/arch.h"
#include "core/arithmetic.h"
#include "ops/common/prefetch.h"

namespace wavefit {

// More would evict what the first lines brought, before it is read.
inline Prefetch plan_prefetch(wavefit_buffer memory, int64_t busy_workgroups, const Arch& arch) {
  constexpr size_t kMaxBytes = 24 << 20;
  constexpr int kLinesPerWorkgroup = 2048;
  if (!arch.has_pdl || memory.data == nullptr) return {};
  const auto lines = static_cast<int>(min(memory.bytes, kMaxBytes) / kCacheLineBytes);
  const int64_t idle = max(arch.compute_units - busy_workgroups, 0);
  return {static_cast<const char*>(memory.data), lines,
          static_cast<int>(min(idle, ceil_div(lines, kLinesPerWorkgroup)))};
}

}  // namespace wavefit
