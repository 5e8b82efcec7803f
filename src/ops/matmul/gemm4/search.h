// Chooses a tensor-core 4-bit GEMM, and how to divide a problem among its workgroups.
#pragma once

#include "ops/matmul/gemm4/plan.h"

namespace wavefit {

// Whether Hopper's unaligned kernel takes a problem, within the workspace's limit.
bool fits_unaligned(const Gemm4Problem& problem, const Arch& arch);

// Offers every schedule that fits the architecture. Has no steps unless the chooser prefers one.
Gemm4Plan search_gemm4_tiles(const Gemm4Problem& problem, const Arch& arch, bool ragged,
                             Chooser& chooser);

}  // namespace wavefit
