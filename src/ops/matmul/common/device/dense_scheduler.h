// The tile scheduler of plain and batched products.
#pragma once

#include "ops/matmul/common/device/tile.h"

namespace wavefit {

// `piece` is below schedule.pieces(). Neighbouring parts cover the same depth of different tiles,
// so they share operands.
WF_DEVICE GemmTile dense_tile(const GemmParams& p, int piece) {
  const GemmSchedule& schedule = p.schedule;
  GemmTile tile = {};
  tile.depth_end = p.product.depth;
  tile.part = GemmTile::kWhole;
  tile.biased = true;
  auto index = static_cast<unsigned>(piece);
  if (piece >= schedule.whole_tiles) {
    tile.part = piece - schedule.whole_tiles;
    const unsigned split = static_cast<unsigned>(tile.part) / schedule.split_tiles;
    index -= split * schedule.split_tiles;
    tile.depth_begin = static_cast<int>(split) * schedule.split_depth;
    tile.depth_end =
        tile.depth_begin + lesser(schedule.split_depth, p.product.depth - tile.depth_begin);
  }
  const unsigned batch_tiles = schedule.down * schedule.across;
  if (index >= batch_tiles) {
    tile.batch = static_cast<int>(index / batch_tiles);
    index %= batch_tiles;
  }
  const TilePlace place = place_in_bands(index, schedule.down, schedule.across, schedule.band);
  tile.row = place.down * schedule.tile_rows;
  tile.column = place.across * schedule.tile_columns;
  tile.rows = lesser(schedule.tile_rows, p.product.rows - tile.row);
  tile.columns = lesser(schedule.tile_columns, p.product.columns - tile.column);
  return tile;
}

}  // namespace wavefit
