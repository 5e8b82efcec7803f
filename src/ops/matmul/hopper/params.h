// The Hopper kernel's arguments.
#pragma once

#include "ops/matmul/common/loop_weight.h"
#include "ops/matmul/common/params.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

// The kernels round a code to 16 bits before they scale it. Stretched, FP4's codes are exact there,
// and NF4's lose a third less. Gives the factor on the scales that makes up for it.
inline float stretch_codebook(GemmParams& params) {
  const float stretch = params.weight.code == Code4::kFp4 ? 1.5F : 1.1171875F;
  for (float& value : params.codebook.values) value *= stretch;
  return 1 / stretch;
}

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
