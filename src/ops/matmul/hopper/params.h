// The Hopper kernel's arguments.
#pragma once

#include "ops/matmul/common/loop_weight.h"
#include "ops/matmul/common/params.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

struct OperandMaps {
  TensorMap mma_a;
  TensorMap mma_b;
};

struct HopperParams : GemmParams {
  HopperShape shape;
  float scale_factor;  // see stretch_codebook
  ScaleMaxima maxima;
  const OperandMaps* listed_maps;  // on the device, for each entry of a list
  int32_t* tile_counter;           // or null, if tiles are dealt in advance
  OperandMaps maps;
  TensorMap width_maps[HopperTile::kWide / HopperTile::kWidthStep];  // of mma_b
};

struct HopperPackedParams : HopperParams {
  PackedWeight packed;
  TensorMap record_map;
};

struct RealignedParams : HopperParams {
  TensorMap class_maps[kAlignClasses];  // of mma_a, one for each alignment class
};

}  // namespace wavefit
