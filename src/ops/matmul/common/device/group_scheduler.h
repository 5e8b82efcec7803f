// The tile scheduler of grouped GEMMs, whose sizes only the device knows, and of lists.
#pragma once

#include "ops/matmul/common/device/offsets.h"
#include "ops/matmul/common/device/tile.h"

namespace wavefit {

// The tiles of all groups form one sequence, and these are a group's.
struct Group {
  GemmTile whole;
  int first_tile;
  int tiles_m;
  int tiles_n;
  int tile_m;
  int tile_n;

  [[nodiscard]] WF_DEVICE int end_tile() const { return first_tile + tiles_m * tiles_n; }

  [[nodiscard]] WF_DEVICE GemmTile tile(int index, int raster_group) const {
    const TileCoords coords = rasterize(index - first_tile, tiles_m, tiles_n, raster_group);
    GemmTile tile = whole;
    tile.row += coords.m * tile_m;
    tile.column += coords.n * tile_n;
    tile.rows = min(tile_m, whole.rows - coords.m * tile_m);
    tile.columns = min(tile_n, whole.columns - coords.n * tile_n);
    return tile;
  }
};

// A whole warp walks the groups, 32 at a time, and every lane gets the same answers.
//
// Call has_bad_offsets first. Each end is still clamped, so that not even offsets that another
// stream is writing lead out of bounds. What lies past the last end is one more group, with K = 0
// and no bias.
//
// `OnHopper`, it spends three registers to save each search three divisions.
template <bool OnHopper = false>
class GroupScheduler {
 public:
  // Finds the group that has tile `index`, if there is one. Indices must not decrease.
  WF_DEVICE bool find(const GemmParams& p, int index, Group& group) {
    while (index >= tiles_so_far_) {
      if (groups_so_far_ > p.matmul.batches) return false;
      read_groups(p);
    }
    const int lane = warp_sum(own_end_tile_ <= index ? 1 : 0);
    const GemmTile whole = extent_of(p, groups_so_far_ - kWarpSize + lane,
                                     isa::shuffle(own_begin_, lane), isa::shuffle(own_end_, lane));
    const Tiling tiling =
        OnHopper ? Tiling{isa::shuffle(tiling_.tiles_m, lane), isa::shuffle(tiling_.tiles_n, lane),
                          isa::shuffle(tiling_.size, lane)}
                 : tiling_of(p, whole);
    const Ragged ragged = p.matmul.ragged;
    group = {.whole = whole,
             .first_tile = isa::shuffle(own_end_tile_, lane) - tiling.tiles_m * tiling.tiles_n,
             .tiles_m = tiling.tiles_m,
             .tiles_n = tiling.tiles_n,
             .tile_m = ragged == Ragged::kM ? tiling.size : p.schedule.tile_m,
             .tile_n = ragged == Ragged::kN ? tiling.size : p.schedule.tile_n};
    return true;
  }

 private:
  // How a group divides into tiles. `size` is their extent along a ragged axis.
  struct Tiling {
    int tiles_m;
    int tiles_n;
    int size;
  };

  WF_DEVICE static int lane() { return isa::opaque(isa::thread_x()) % kWarpSize; }

  WF_DEVICE void read_groups(const GemmParams& p) {
    const Matmul& matmul = p.matmul;
    const int index = groups_so_far_ + lane();
    if (matmul.ragged != Ragged::kNone) {
      const int length = matmul.ragged_length();
      const int before = isa::shuffle(own_end_, kWarpSize - 1);
      const int given = index < matmul.batches ? isa::load<int32_t>(matmul.ends + index) : length;
      own_end_ = warp_scan(clamp(given, before, length), [](int a, int b) { return max(a, b); });
      const int neighbours = isa::shuffle(own_end_, max(lane() - 1, 0));
      own_begin_ = lane() == 0 ? before : neighbours;
    }
    tiling_ = {};
    if (index < matmul.batches || has_zero_tail(matmul))
      tiling_ = tiling_of(p, extent_of(p, index, own_begin_, own_end_));
    own_end_tile_ = tiles_so_far_ + warp_scan(tiling_.tiles_m * tiling_.tiles_n,
                                              [](int a, int b) { return a + b; });
    tiles_so_far_ = isa::shuffle(own_end_tile_, kWarpSize - 1);
    groups_so_far_ += kWarpSize;
  }

  WF_DEVICE static bool has_zero_tail(const Matmul& matmul) {
    return !matmul.epilogue.accumulate &&
           (matmul.ragged == Ragged::kM || matmul.ragged == Ragged::kN);
  }

  WF_DEVICE static GemmTile extent_of(const GemmParams& p, int index, int begin, int end) {
    const Matmul matmul = matmul_of(p, index);
    const bool tail = index >= p.matmul.batches;
    const auto first = [&](Ragged axis) { return p.matmul.ragged == axis ? begin : 0; };
    const auto last = [&](Ragged axis, int size) { return p.matmul.ragged == axis ? end : size; };
    return {.batch = tail ? 0 : index,
            .row = first(Ragged::kM),
            .column = first(Ragged::kN),
            .rows = last(Ragged::kM, matmul.m) - first(Ragged::kM),
            .columns = last(Ragged::kN, matmul.n) - first(Ragged::kN),
            .k_begin = first(Ragged::kK),
            .k_end = tail ? 0 : last(Ragged::kK, matmul.k),
            .partial = GemmTile::kWhole,
            .biased = !tail};
  }

  WF_DEVICE static Tiling tiling_of(const GemmParams& p, const GemmTile& whole) {
    const Matmul& matmul = p.matmul;
    if (matmul.ragged == Ragged::kK && whole.k_begin == whole.k_end && matmul.epilogue.accumulate &&
        matmul.bias.data == nullptr) {
      return {};
    }
    const auto tiles_m = ceil_div<unsigned>(whole.rows, p.schedule.tile_m);
    const bool is_last = OnHopper && whole.column >= p.schedule.last_wave;
    const auto tiles_n = ceil_div<unsigned>(
        whole.columns, is_last ? GemmSchedule::kLastWaveTileN : p.schedule.tile_n);
    const bool along_m = matmul.ragged == Ragged::kM;
    const auto size = ceil_div<unsigned>(along_m ? whole.rows : whole.columns,
                                         max(along_m ? tiles_m : tiles_n, 1));
    return {static_cast<int>(tiles_m), static_cast<int>(tiles_n),
            static_cast<int>(round_up(size, p.schedule.granule))};
  }

  int groups_so_far_ = 0;
  int tiles_so_far_ = 0;
  int own_begin_ = 0;
  int own_end_ = 0;
  int own_end_tile_ = 0;
  Tiling tiling_ = {};
};

}  // namespace wavefit
