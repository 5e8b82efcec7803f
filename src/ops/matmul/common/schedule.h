// How a GEMM is cut into tiles, and the order in which they are taken.
#pragma once

#include "core/arithmetic.h"

namespace wavefit {

// A workgroup, or a cluster of them, takes one work tile at a time. The first work tiles are whole
// tiles. Each later tile is split along K, and its partials are reduced.
struct GemmSchedule {
  int tile_m;
  int tile_n;
  int tiles_m;  // in one batch
  int tiles_n;
  int raster_group;  // tile columns that are walked side by side, so that they share the cache
  int chiplets;      // that take workgroups round-robin, each with its own cache
  int whole_tiles;
  int split_tiles;
  int splits;
  int k_per_split;
  int granule;                // a group's tiles share its ragged axis evenly, in multiples of this
  bool always_check = false;  // bounds checks even in whole tiles

  // On Hopper, groups from this column on take narrower tiles, so that workers end closer together.
  // Only a tile that is nearly as wide as can be is worth halving.
  static constexpr int kLastWaveTileN = 208;
  int last_wave = INT32_MAX;

  [[nodiscard]] WF_HOST_DEVICE constexpr int work_tiles() const {
    return whole_tiles + split_tiles * splits;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int tile_elements() const { return tile_m * tile_n; }
};

struct TileCoords {
  int m;
  int n;
};

WF_HOST_DEVICE constexpr TileCoords rasterize(unsigned index, unsigned tiles_m, unsigned tiles_n,
                                              unsigned raster_group) {
  raster_group = min(raster_group, tiles_n);
  const unsigned first = index / (raster_group * tiles_m) * raster_group;
  const unsigned width = min(raster_group, tiles_n - first);
  index -= first * tiles_m;
  return {static_cast<int>(index / width), static_cast<int>(first + index % width)};
}

// Workgroup i runs on chiplet i % chiplets. This renumbers `count` of them so that each chiplet
// gets batches of neighbouring tiles.
WF_HOST_DEVICE constexpr int chiplet_order(unsigned index, unsigned count, unsigned chiplets) {
  constexpr unsigned kBatch = 32;  // about the workgroups that a chiplet runs at once
  const unsigned first = index / (kBatch * chiplets) * (kBatch * chiplets);
  const unsigned length = min(count - first, kBatch * chiplets);
  const unsigned chiplet = index % chiplets;
  return static_cast<int>(first + chiplet * (length / chiplets) + min(chiplet, length % chiplets) +
                          (index - first) / chiplets);
}

// The epilogue handles this many accumulators together. They are neighbours in the output.
inline constexpr int kFloat4Size = 4;

}  // namespace wavefit
