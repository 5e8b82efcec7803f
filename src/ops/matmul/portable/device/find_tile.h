// Asks the scheduler that suits a product for one of its pieces.
#pragma once

#include "ops/matmul/common/device/dense_scheduler.h"
#include "ops/matmul/common/device/group_scheduler.h"
#include "ops/matmul/portable/device/parked_tile.h"

namespace wavefit::portable {

// After bad offsets it is one that no product has. A branch around the loop would spill.
WF_DEVICE unsigned first_piece(const GemmParams& p, int threads) {
  const unsigned first = chiplet_order(isa::workgroup_x(), isa::grid_x(), p.schedule.chiplets);
  if (!has_bad_offsets(p.matmul)) return first;
  fill_with_nan(p.matmul, isa::opaque(isa::thread_x()), threads);
  return INT32_MAX;
}

// False if there are no more. The whole workgroup asks, and `piece` may not fall.
WF_DEVICE bool find_tile(const GemmParams& p, GroupScheduler<>& groups, unsigned piece,
                         GemmTile& tile) {
  if (is_dense(p)) {
    const unsigned pieces = p.schedule.work_tiles();
    if (piece >= pieces) return false;
    tile = dense_tile(p, static_cast<int>(piece));
  } else {
    Group group = {};
    if (isa::wave_uniform(groups.find(p, static_cast<int>(piece), group) ? 1 : 0) == 0)
      return false;
    tile = group.tile(static_cast<int>(piece), p.schedule.raster_group);
  }
  tile = uniform(tile);
  return true;
}

}  // namespace wavefit::portable
