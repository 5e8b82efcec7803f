// What the host passes to the 4-bit GEMM kernels.
#pragma once

#include "core/operands.h"
#include "core/tensor_map.h"
#include "layout/gemm4_tiles.h"

namespace wavefit {

struct Gemm4Params : Gemm4Operands {
  Codebook codebook;
  int phases;               // see layout/row_phases.h
  bool vector_activations;  // rows of `a` are contiguous and start on 16 bytes
};

struct Gemm4TileParams : Gemm4Params {
  TileSchedule schedule;
  float* partial_sums;  // [splits, m, n]
};

struct Gemm4WgmmaParams : Gemm4TileParams {
  TensorMap weight_map;
  TensorMap activation_map;
};

}  // namespace wavefit
