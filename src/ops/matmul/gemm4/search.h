// Chooses among the tensor-core 4-bit GEMMs, and the ways to deal a problem to their workgroups.
#pragma once

#include "ops/matmul/gemm4/plan.h"

namespace wavefit {

// Whether Hopper's phased kernel takes a problem that is not aligned, within the workspace's limit.
bool can_phase(const Gemm4Problem& problem, const Arch& arch);

// Lists every schedule that fits the architecture, and takes the one of least estimated time.
Gemm4Plan plan_gemm4_tiles(const Gemm4Problem& problem, const Arch& arch, bool ragged);

}  // namespace wavefit
