// Chooses a tensor-core 4-bit GEMM, and how to divide a problem among its workgroups.
#pragma once

#include "ops/matmul/gemm4/plan.h"

namespace wavefit {

// Whether Hopper's unaligned kernel takes a problem, within the workspace's limit.
bool fits_unaligned(const Gemm4Problem& problem, const Arch& arch);

// Lists every schedule that fits the architecture, and takes the one of least estimated time.
Gemm4Plan plan_gemm4_tiles(const Gemm4Problem& problem, const Arch& arch, bool ragged);

}  // namespace wavefit
