// Estimates the portable and scaled main loops' times from an architecture's rates. The estimates
// only rank the choices for one problem.
#pragma once

#include <vector>

#include "arch/arch.h"
#include "ops/matmul/common/problem.h"
#include "ops/matmul/portable/config.h"
#include "ops/matmul/portable/scaled_config.h"

namespace wavefit {

struct PortableEstimate {
  double us;
  int split_tiles = 0;
  int splits = 1;
};

// What a schedule needs to know of a kernel.
struct PortableTile {
  int m;
  int n;
  int k;  // of one K block
  int threads;
  int shared_bytes;
  int resident;  // the workgroups that one compute unit runs at once
};

PortableTile portable_tile(const PortableShape& shape, const Arch& arch);
PortableTile portable_tile(const ScaledShape& shape, const Arch& arch);

// One for each split-K count.
std::vector<PortableEstimate> estimate_portable(const GemmProblem& problem,
                                                const PortableShape& shape, const Arch& arch);
std::vector<PortableEstimate> estimate_portable(const GemmProblem& problem,
                                                const ScaledShape& shape, const Arch& arch);

// The time to copy an operand into the workspace.
double copy_us(int64_t bytes, const Arch& arch);

}  // namespace wavefit
