// Where the boxes of a tile of the Hopper 4-bit GEMM start.
#pragma once

#include "isa/hopper.h"
#include "ops/matmul/gemm4/device/tile.h"

namespace wavefit {

// A position along K counts from the start of the phase's lead, where there is one.
class Gemm4Boxes {
 public:
  WF_DEVICE Gemm4Boxes(const Gemm4WgmmaParams& p, const Gemm4Tile& tile)
      : weight_map(p.weight_map),
        weights_{0, tile.first_row},
        activations_{0, static_cast<int>(tile.first_token)} {}

  // A box must start on 16 bytes, so the copy of the activations supplies the rest of the lead.
  WF_DEVICE Gemm4Boxes(const Gemm4PhasedParams& p, const Gemm4Tile& tile)
      : weight_map(tile.phase.rows() * p.phases > p.n ? p.longer_phases_map : p.weight_map),
        weights_{static_cast<int>(tile.phase.first_chunk(0)) * kChunkBytes, tile.first_row},
        activations_{-2 * (tile.phase.lead() / 8 * 8), static_cast<int>(tile.first_token),
                     tile.phase.lead() % 8 / p.shift_step} {}

  [[nodiscard]] WF_DEVICE isa::TmaCoords weights(int k) const {
    return {weights_.element + k / 2, weights_.row};
  }
  [[nodiscard]] WF_DEVICE isa::TmaCoords activations(int k) const {
    return {activations_.element + 2 * k, activations_.row, activations_.batch};
  }

  const TensorMap& weight_map;

 private:
  isa::TmaCoords weights_;
  isa::TmaCoords activations_;
};

}  // namespace wavefit
