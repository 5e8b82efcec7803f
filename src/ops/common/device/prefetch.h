#pragma once

#include "isa/isa.h"
#include "ops/common/prefetch.h"

namespace wavefit {

// Gives whether this workgroup is one that only prefetches.
WF_DEVICE bool prefetch_if_spare(const Prefetch& prefetch) {
  const int own = isa::grid_x() - 1 - isa::workgroup_x();
  if (own >= prefetch.workgroups) return false;
  WF_NO_UNROLL
  for (int line = own * isa::thread_count() + isa::thread_x(); line < prefetch.lines;
       line += prefetch.workgroups * isa::thread_count())
    isa::prefetch_line(prefetch.data + int64_t{line} * kCacheLineBytes);
  return true;
}

}  // namespace wavefit
