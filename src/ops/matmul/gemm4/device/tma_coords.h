// The TMA coordinates of a tile of the Hopper 4-bit GEMM.
#pragma once

#include "isa/hopper.h"
#include "ops/matmul/gemm4/device/tile.h"

namespace wavefit {

// Positions along K count from the aligned boundary before a row.
class Gemm4TmaCoords {
 public:
  WF_DEVICE Gemm4TmaCoords(const TensorMap& map, const Gemm4Tile& tile)
      : weight_map(map),
        weights_{0, tile.first_row},
        activations_{0, static_cast<int>(tile.first_token)} {}

  WF_DEVICE Gemm4TmaCoords(const Gemm4WgmmaParams& p, const Gemm4Tile& tile, int /*weight*/)
      : Gemm4TmaCoords(p.weight_map, tile) {}
  WF_DEVICE Gemm4TmaCoords(const Gemm4MergedWgmmaParams& p, const Gemm4Tile& tile, int weight)
      : Gemm4TmaCoords(p.weight_maps[weight], tile) {}

  // A box must start on 16 bytes, so a shifted copy supplies the rest of the offset.
  WF_DEVICE Gemm4TmaCoords(const Gemm4UnalignedParams& p, const Gemm4Tile& tile, int /*weight*/)
      : weight_map(tile.row_class.rows() * p.classes > p.n ? p.longer_classes_map : p.weight_map),
        weights_{static_cast<int>(tile.row_class.first_chunk(0)) * kChunkBytes, tile.first_row},
        activations_{-2 * (tile.row_class.offset() / 8 * 8), static_cast<int>(tile.first_token),
                     tile.row_class.offset() % 8 / p.shift_step} {}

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
