// The small Hopper kernel's arguments.
#pragma once

#include "ops/matmul/hopper/params.h"
#include "ops/matmul/hopper/small/config.h"

namespace wavefit {

// The grid has the tiles of mma_a along x, those of mma_b along y, and the batches along z. A
// persistent one is a single row of clusters along x.
struct SmallParams : GemmParams {
  alignas(64) SmallShape shape;
  bool stores_vectors;  // see has_vector_output
  TensorMap a_map;
  TensorMap b_map;
};

struct SmallDecodingParams : SmallParams {
  float scale_factor;  // see stretch_codebook
  ScaleMaxima maxima;
  bool is_packed;
  PackedDecoding decoding;
  PackedWeight packed;
  TensorMap record_map;
};

}  // namespace wavefit
