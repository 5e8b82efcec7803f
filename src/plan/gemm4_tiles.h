// Chooses among the tensor-core 4-bit GEMMs, and the ways to deal a problem to their workgroups.
#pragma once

#include "plan/gemm4.h"

namespace wavefit {

// Lists every schedule that fits the architecture, and takes the one of least estimated time.
Gemm4Plan plan_gemm4_tiles(const Gemm4Problem& problem, const Arch& arch, bool ragged);

}  // namespace wavefit
