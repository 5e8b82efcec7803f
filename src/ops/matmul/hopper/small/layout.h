// Lays a tile's operands and stages out in the small kernel's shared memory.
#pragma once

#include <optional>

#include "ops/matmul/common/problem.h"
#include "ops/matmul/hopper/small/config.h"

namespace wavefit {

// With no cluster and no stages yet. Gives nothing if the kernel cannot take such a stage.
std::optional<SmallShape> small_shape(const GemmProblem& problem, int rows, int width,
                                      int stage_k_blocks);

// PDL would put two workgroups on a unit that happens to be free, and leave another idle.
inline int alone_on_unit(int shared_bytes, const Arch& arch) {
  return max(shared_bytes, arch.shared_bytes / 2 + 512);
}

// Gives the bytes of shared memory, or 0 if too few stages fit.
int place_stages(SmallShape& shape, const GemmProblem& problem, const SmallVariant& variant,
                 const Arch& arch);

}  // namespace wavefit
