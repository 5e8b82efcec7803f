// The tile scheduler of plain and batched GEMMs.
#pragma once

#include "ops/matmul/common/device/tile.h"

namespace wavefit {

// `work_tile` is below schedule.work_tiles(). Neighbouring partials cover the same K range of
// different tiles, so they share operands.
template <class Params>
WF_DEVICE GemmTile dense_tile(const Params& p, int work_tile) {
  const GemmSchedule& schedule = p.schedule;
  GemmTile tile = {};
  tile.k_end = p.matmul.k;
  tile.partial = GemmTile::kWhole;
  tile.biased = true;
  auto index = static_cast<unsigned>(work_tile);
  if (work_tile >= schedule.whole_tiles) {
    tile.partial = work_tile - schedule.whole_tiles;
    const unsigned split = static_cast<unsigned>(tile.partial) / schedule.split_tiles;
    index -= split * schedule.split_tiles;
    tile.k_begin = static_cast<int>(split) * schedule.k_per_split;
    tile.k_end = tile.k_begin + min(schedule.k_per_split, p.matmul.k - tile.k_begin);
  }
  const unsigned batch_tiles = schedule.tiles_m * schedule.tiles_n;
  if (index >= batch_tiles) {
    tile.batch = static_cast<int>(index / batch_tiles);
    index %= batch_tiles;
  }
  const TileCoords coords =
      rasterize(index, schedule.tiles_m, schedule.tiles_n, schedule.raster_group);
  tile.row = coords.m * schedule.tile_m;
  tile.column = coords.n * schedule.tile_n;
  tile.rows = min(schedule.tile_m, p.matmul.m - tile.row);
  tile.columns = min(schedule.tile_n, p.matmul.n - tile.column);
  return tile;
}

}  // namespace wavefit
