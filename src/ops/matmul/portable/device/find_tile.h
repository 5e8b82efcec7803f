// Gets a work tile from the dense or the group scheduler.
#pragma once

#include "ops/matmul/common/device/dense_scheduler.h"
#include "ops/matmul/common/device/group_scheduler.h"
#include "ops/matmul/portable/device/saved_tile.h"

namespace wavefit::portable {

// With bad offsets it is past any GEMM's last. A branch around the loop would spill registers.
WF_DEVICE unsigned first_work_tile(const GemmParams& p, int threads) {
  const unsigned first = chiplet_order(isa::workgroup_x(), isa::grid_x(), p.schedule.chiplets);
  if (!has_bad_offsets(p.matmul)) return first;
  fill_with_nan(p.matmul, isa::opaque(isa::thread_x()), threads);
  return INT32_MAX;
}

// False if there are no more. The whole workgroup calls it, and `work_tile` must not decrease.
template <bool TakesGroups = true>
WF_DEVICE bool find_tile(const GemmParams& p, GroupScheduler<>& groups, unsigned work_tile,
                         GemmTile& tile) {
  if (!TakesGroups || is_dense(p)) {
    const unsigned count = p.schedule.work_tiles();
    if (work_tile >= count) return false;
    tile = dense_tile(p, static_cast<int>(work_tile));
  } else {
    Group group = {};
    if (isa::wave_uniform(groups.find(p, static_cast<int>(work_tile), group) ? 1 : 0) == 0)
      return false;
    tile = group.tile(static_cast<int>(work_tile), p.schedule.raster_group);
  }
  tile = uniform(tile);
  return true;
}

}  // namespace wavefit::portable
