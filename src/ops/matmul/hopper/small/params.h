// The small Hopper kernel's arguments.
#pragma once

#include "ops/matmul/common/params.h"
#include "ops/matmul/hopper/small/config.h"

namespace wavefit {

// The grid has the tiles of mma_a along x, those of mma_b along y, and the batches along z.
struct SmallParams : GemmParams {
  alignas(64) SmallShape shape;
  bool stores_vectors;  // see has_vector_output
  TensorMap a_map;
  TensorMap b_map;
};

}  // namespace wavefit
