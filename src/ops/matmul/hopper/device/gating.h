// An expert layer's activation in the epilogue. The weight is mma_a, and the bf16 output has one
// row for each two of its rows.
//
// If gate and up alternate, a staged vector has four of each. If they are the weight's halves, a
// workgroup takes a tile of gate and then the same tile of up, so no loader knows of the halves.
// The rounded gate waits in the registers that would have waited to be stored. What those have no
// room for goes to the workgroup's own part of the workspace, which stays in L2.
#pragma once

#include "ops/common/device/device_math.h"
#include "ops/common/device/unaligned.h"
#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

// Tiles of halves are scheduled at twice their height. This is the gate's part of one.
WF_DEVICE GemmTile gate_of(GemmTile both) {
  both.row /= 2;
  both.rows /= 2;
  return both;
}

// `first_row` is that of the whole cluster's tile.
WF_DEVICE void point_at_activations(WorkTile& work, const HopperParams& p, int first_row) {
  constexpr int kHalfElement = sizeof(Bf16) / 2;
  work.activation = p.shape.activation;
  if (p.shape.activation.interleaved) {
    work.output.out.data -= kHalfElement * work.tile.row;
    work.path = StorePath::kInterleavedVectors;
  } else if (first_row < p.matmul.m / 2) {
    work.path = StorePath::kGate;
  } else {
    work.output.out.data -= kHalfElement * p.matmul.m;
    work.path = StorePath::kGatedVectors;
  }
  work.gates = p.shape.gates + int64_t{isa::workgroup_x()} * p.shape.gate_bytes();
}

// Up is rounded too, so that the bits are those of a layer that stores both.
WF_DEVICE uint32_t activate_pair(uint32_t gate, float low, float high) {
  const Words<4> both = {{gate, isa::round_pair<Bf16>(low, high)}};
  const auto value = [&](int i) {
    return Activation{HopperShape::kOfHalves, false, 0, 0}
        .of<DeviceMath>(element_of<Bf16>(both, i), element_of<Bf16>(both, 2 + i))
        .value;
  };
  return isa::round_pair<Bf16>(value(0), value(1));
}

WF_DEVICE Words<2> activate_interleaved(const Words<4>& both, const Activation& given) {
  const auto value = [&](int i) {
    return Activation{HopperShape::kOfInterleaved, true, given.alpha, given.limit}
        .of<DeviceMath>(element_of<Bf16>(both, 2 * i), element_of<Bf16>(both, 2 * i + 1))
        .value;
  };
  return {{isa::round_pair<Bf16>(value(0), value(1)), isa::round_pair<Bf16>(value(2), value(3))}};
}

}  // namespace wavefit
