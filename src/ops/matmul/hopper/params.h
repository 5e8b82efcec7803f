// What the host passes to the Hopper main loop.
#pragma once

#include "ops/matmul/common/params.h"
#include "ops/matmul/hopper/config.h"

namespace wavefit {

struct OperandMaps {
  TensorMap mma_a;
  TensorMap mma_b;
};

struct HopperParams : GemmParams {
  HopperShape shape;
  float scale_factor;              // undoes the stretch that a 4-bit codebook was given
  const OperandMaps* listed_maps;  // on the device, for each entry of a list
  OperandMaps maps;
  TensorMap fitted_maps[HopperTile::kWide / HopperTile::kWidthStep];  // of the right operand
};

struct RealignedParams : HopperParams {
  TensorMap phase_maps[kPhases];  // of the left operand
};

}  // namespace wavefit
