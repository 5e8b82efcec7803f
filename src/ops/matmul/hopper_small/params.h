// The small Hopper kernel's arguments.
#pragma once

#include "ops/matmul/common/params.h"
#include "ops/matmul/hopper_small/config.h"

namespace wavefit {

// The schedule counts whole clusters' tiles, but has the sizes of one workgroup's.
struct SmallParams : GemmParams {
  SmallShape shape;
  bool stores_vectors;  // see has_vector_output
  TensorMap a_map;
  TensorMap b_map;
};

}  // namespace wavefit
