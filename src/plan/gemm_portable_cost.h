// Estimates the portable main loop's time from an architecture's rates. The estimates only rank
// the choices for one problem.
#pragma once

#include <vector>

#include "layout/portable_gemm.h"
#include "plan/arch.h"
#include "plan/gemm_problem.h"

namespace wavefit {

struct PortableEstimate {
  double us;
  int split_tiles = 0;
  int splits = 1;
};

// One for each way to split the depth.
std::vector<PortableEstimate> estimate_portable(const GemmProblem& problem,
                                                const PortableShape& shape, const Arch& arch);

// Of an operand into the workspace.
double copy_us(int64_t bytes, const Arch& arch);

// The workgroups that one compute unit runs at once.
int resident_workgroups(const PortableShape& shape, const Arch& arch);

}  // namespace wavefit
