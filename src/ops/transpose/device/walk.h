// Finds a workgroup's tile of a transpose.
#pragma once

#include "isa/isa.h"
#include "ops/transpose/params.h"

namespace wavefit {

struct TileOrigin {
  int64_t in_offset = 0;  // in bytes
  int64_t out_offset = 0;
  uint32_t edge_tiles[2] = {};  // how far along each of the walk's edge axes it is
};

WF_DEVICE TileOrigin find_origin(const TransposeParams& p) {
  TileOrigin origin;
  uint32_t index = p.first_tile + isa::workgroup_x();
  WF_NO_UNROLL
  for (int i = 0; i < p.walk.rank; ++i) {
    const TileWalk::Axis& axis = p.walk.axes[i];
    const uint32_t digit = axis.tiles.take(index);
    origin.in_offset += digit * axis.in_step;
    origin.out_offset += digit * axis.out_step;
    if (i == p.walk.edge_axes[0]) origin.edge_tiles[0] = digit;
    if (i == p.walk.edge_axes[1]) origin.edge_tiles[1] = digit;
  }
  return origin;
}

}  // namespace wavefit
