// The tile and shared-memory map of the portable tensor-core 4-bit GEMM.
#pragma once

#include "ops/matmul/gemm4/config.h"

namespace wavefit {

// One warp's tile, which is fixed when the kernel is compiled.
struct MmaTile {
  int tokens;  // rows of the activations, a multiple of 8
  int rows;    // rows of the weight, a multiple of 16
  int block_k;
  int stages;     // of the pipeline
  int max_warps;  // bounds the registers of a thread
  bool ragged;    // takes any K, block size and activations, at some cost

  // The scale group: consecutive weights that are known to share a scale.
  [[nodiscard]] WF_HOST_DEVICE constexpr int group_k() const { return ragged ? 32 : 64; }

  // Instructions then limit it more than memory does. It stages a whole tile of tokens, so that a
  // lane reads them all from one address.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_wide() const { return tokens > 16 && !ragged; }
};

// Registers limit the warps of the wider tiles.
WF_HOST_DEVICE constexpr MmaTile mma_tile(const Gemm4Variant& variant) noexcept {
  const int tokens = variant.tokens;
  const bool ragged = variant.method == Gemm4Method::kRaggedMma;
  return {.tokens = tokens,
          .rows = 32,
          .block_k = ragged ? 128 : 256,
          .stages = ragged ? 3 : 2,
          .max_warps = tokens == 8 ? 16 : (tokens == 16 && !ragged && !variant.merged ? 12 : 8),
          .ragged = ragged};
}

// The stages follow the tables. In a stage, each slice has its warps' weights, then activations.
class MmaSharedMap {
 public:
  // `tokens` may be fewer than the tile's.
  WF_HOST_DEVICE constexpr MmaSharedMap(MmaTile tile, WarpGrid warps, int tokens, int base = 0)
      : first_stage_(base + PairTables::kBytes),
        warp_weight_bytes_(tile.rows * tile.block_k / 2),
        slice_weight_bytes_(warps.row_warps * warp_weight_bytes_),
        slice_bytes_(slice_weight_bytes_ +
                     (tile.is_wide() ? tile.tokens : tokens) * tile.block_k * 2),
        stage_bytes_(warps.slices * slice_bytes_) {}

  [[nodiscard]] WF_HOST_DEVICE constexpr int stage_bytes() const { return stage_bytes_; }

  // Addresses in the first stage.
  [[nodiscard]] WF_HOST_DEVICE constexpr int weights(int slice, int row_warp) const {
    return first_stage_ + slice * slice_bytes_ + row_warp * warp_weight_bytes_;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int activations(int slice) const {
    return weights(slice, 0) + slice_weight_bytes_;
  }

  [[nodiscard]] constexpr int bytes(int stages) const {
    return PairTables::kBytes + stages * stage_bytes_;
  }

 private:
  int first_stage_;
  int warp_weight_bytes_;
  int slice_weight_bytes_;
  int slice_bytes_;
  int stage_bytes_;
};

// Where a chunk of a weight row lies in its warp's part of a stage. The swizzle spreads one chunk
// of eight neighbouring rows over all banks, and repeats every eight rows.
WF_HOST_DEVICE constexpr int staged_weight(int block_k, unsigned row, unsigned chunk) {
  const unsigned chunks = block_k / kChunkElements;
  return static_cast<int>((row * chunks + (chunk ^ (row * chunks / 8 % chunks))) * kChunkBytes);
}

// Where eight activations lie in their slice's part. Neighbouring tokens are read together, four
// vectors of each, so they take opposite halves of the banks.
WF_HOST_DEVICE constexpr int staged_activations(int block_k, unsigned token, unsigned vector) {
  return static_cast<int>(token * block_k * 2 + (vector ^ (token % 2 * 4)) * 16);
}

}  // namespace wavefit
