// The order in which a workgroup of the small kernel takes its tiles, and the stages of each.
#pragma once

#include "isa/hopper.h"
#include "ops/matmul/hopper/small/params.h"

namespace wavefit {

WF_DEVICE int own_tiles(const SmallShape& shape) {
  return shape.tiles + (isa::workgroup_x() < shape.longer ? 1 : 0);
}

// Where one of them starts.
struct SmallOrigin {
  int row;
  int column;
  int batch;

  WF_DEVICE static SmallOrigin of(const SmallParams& p, int index) {
    const unsigned tiles_m = p.schedule.tiles_m;
    const unsigned tiles_n = p.schedule.tiles_n;
    unsigned m = isa::workgroup_x() + index * isa::grid_x();
    unsigned n = isa::workgroup_y();
    unsigned batch = isa::workgroup_z();
    if (m >= tiles_m) {
      n += m / tiles_m * p.shape.mma_a.sharers;
      m %= tiles_m;
      batch = n / tiles_n;
      n %= tiles_n;
    }
    return {static_cast<int>(m) * p.shape.mma_a.tile_rows,
            static_cast<int>(n) * p.shape.mma_b.tile_rows, static_cast<int>(batch)};
  }
};

// For a thread that fills some of mma_a's stages, through all the workgroup's tiles.
class StageCursor {
 public:
  WF_DEVICE StageCursor(const SmallParams& p, int first)
      : row_(SmallOrigin::of(p, 0).row), tiles_(own_tiles(p.shape)) {
    advance(p, first);
  }

  WF_DEVICE void advance(const SmallParams& p, int stages) {
    WF_NO_UNROLL
    for (in_tile_ += stages; in_tile_ >= p.shape.tile_stages && ++tile_ < tiles_;
         in_tile_ -= p.shape.tile_stages)
      row_ = SmallOrigin::of(p, tile_).row;
  }

  [[nodiscard]] WF_DEVICE bool exists() const { return tile_ < tiles_; }
  [[nodiscard]] WF_DEVICE int row() const { return row_; }
  [[nodiscard]] WF_DEVICE int k(const SmallShape& shape) const {
    return in_tile_ * shape.stage_k();
  }

 private:
  int row_;
  int tiles_;
  int tile_ = 0;
  int in_tile_ = 0;
};

}  // namespace wavefit
