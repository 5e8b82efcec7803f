#pragma once
#include "isa/hopper.h"
namespace wavefit::isa {
// The same for a barrier anywhere in the cluster, with no branch.
WF_DEVICE void arrive_expecting_if(bool wanted, int mapped_barrier, int bytes) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.s32 wanted, %2, 0;"
      "@wanted mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1; }" ::"r"(mapped_barrier),
      "r"(bytes), "r"(static_cast<int>(wanted))
      : "memory");
}
}  // namespace wavefit::isa
