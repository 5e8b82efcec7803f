// How a product is cut into tiles, and the order in which they are taken.
#pragma once

#include "core/arithmetic.h"

namespace wavefit {

// A worker, which is a workgroup or a cluster of them, takes one piece at a time. The first pieces
// are whole tiles. Each later tile is split along the depth, and a second kernel adds its parts.
struct GemmSchedule {
  int tile_m;
  int tile_n;
  int tiles_m;  // in one batch
  int tiles_n;
  int raster_group;  // tile columns that are walked side by side, so that they share the cache
  int chiplets;      // that workgroups are dealt to in turn, each with a cache of its own
  int whole_tiles;
  int split_tiles;
  int splits;
  int k_per_split;
  int granule;                // a group's tiles share its ragged axis evenly, in multiples of this
  bool always_check = false;  // even whole tiles take the accesses of an edge

  [[nodiscard]] WF_HOST_DEVICE constexpr int work_tiles() const {
    return whole_tiles + split_tiles * splits;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int tile_elements() const { return tile_m * tile_n; }
};

struct TilePlace {
  int down;
  int across;
};

WF_HOST_DEVICE constexpr TilePlace rasterize(unsigned index, unsigned down, unsigned across,
                                             unsigned raster_group) {
  raster_group = min(raster_group, across);
  const unsigned first = index / (raster_group * down) * raster_group;
  const unsigned width = min(raster_group, across - first);
  index -= first * down;
  return {static_cast<int>(index / width), static_cast<int>(first + index % width)};
}

// Workgroup i runs on chiplet i % chiplets. This renumbers `count` of them so that each chiplet
// gets runs of neighbouring tiles.
WF_HOST_DEVICE constexpr int chiplet_order(unsigned index, unsigned count, unsigned chiplets) {
  constexpr unsigned kRun = 32;  // about the workgroups that a chiplet runs at once
  const unsigned first = index / (kRun * chiplets) * (kRun * chiplets);
  const unsigned length = min(count - first, kRun * chiplets);
  const unsigned chiplet = index % chiplets;
  return static_cast<int>(first + chiplet * (length / chiplets) + min(chiplet, length % chiplets) +
                          (index - first) / chiplets);
}

// Sums that a thread finishes together: neighbours in the output.
inline constexpr int kFloat4Size = 4;

}  // namespace wavefit
