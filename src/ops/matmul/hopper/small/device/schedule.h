// The order in which a workgroup of the small kernel takes its tiles, and the stages of each.
#pragma once

#include "isa/hopper.h"
#include "ops/matmul/hopper/small/params.h"

namespace wavefit {

WF_DEVICE int own_tiles(const SmallShape& shape) {
  return shape.tiles + (isa::workgroup_x() < shape.longer ? 1 : 0);
}

class TileCursor {
 public:
  WF_DEVICE explicit TileCursor(const SmallParams& p)
      : m_(isa::workgroup_x()), n_(isa::workgroup_y()), batch_(isa::workgroup_z()) {
    carry(p);
  }

  WF_DEVICE void advance(const SmallParams& p) {
    m_ += isa::grid_x();
    carry(p);
  }

  [[nodiscard]] WF_DEVICE int row(const SmallShape& shape) const {
    return static_cast<int>(m_) * shape.mma_a.tile_rows;
  }
  [[nodiscard]] WF_DEVICE int column(const SmallShape& shape) const {
    return static_cast<int>(n_) * shape.mma_b.tile_rows;
  }
  [[nodiscard]] WF_DEVICE int batch() const { return static_cast<int>(batch_); }

 private:
  WF_DEVICE void carry(const SmallParams& p) {
    const unsigned tiles_m = p.schedule.tiles_m;
    const unsigned tiles_n = p.schedule.tiles_n;
    if (m_ < tiles_m) return;
    n_ += m_ / tiles_m * p.shape.mma_a.sharers;
    m_ %= tiles_m;
    batch_ += n_ / tiles_n;
    n_ %= tiles_n;
  }

  unsigned m_;
  unsigned n_;
  unsigned batch_;
};

// For a thread that fills some of the stages, through all the workgroup's tiles.
class StageCursor {
 public:
  WF_DEVICE StageCursor(const SmallParams& p, int first)
      : tile_(p), left_(own_tiles(p.shape) * p.shape.tile_stages) {
    advance(p, first);
  }

  WF_DEVICE void advance(const SmallParams& p, int stages) {
    left_ -= stages;
    WF_NO_UNROLL
    for (in_tile_ += stages; in_tile_ >= p.shape.tile_stages && exists();
         in_tile_ -= p.shape.tile_stages)
      tile_.advance(p);
  }

  [[nodiscard]] WF_DEVICE bool exists() const { return left_ > 0; }
  [[nodiscard]] WF_DEVICE const TileCursor& tile() const { return tile_; }
  [[nodiscard]] WF_DEVICE int k(const SmallShape& shape) const {
    return in_tile_ * shape.stage_k();
  }

 private:
  TileCursor tile_;
  int left_;
  int in_tile_ = 0;
};

}  // namespace wavefit
