// The tile scheduler of grouped products, whose sizes only the device knows, and of lists.
#pragma once

#include "kernels/gemm/tile.h"
#include "kernels/warp.h"

namespace wavefit {

// The tiles of all groups form one sequence, and these are a group's.
struct Group {
  GemmTile whole;
  int first_tile;
  int down;
  int across;
  int tile_rows;
  int tile_columns;

  [[nodiscard]] WF_DEVICE int end_tile() const { return first_tile + down * across; }

  [[nodiscard]] WF_DEVICE GemmTile tile(int index, int band) const {
    const TilePlace place = place_in_bands(index - first_tile, down, across, band);
    GemmTile tile = whole;
    tile.row += place.down * tile_rows;
    tile.column += place.across * tile_columns;
    tile.rows = lesser(tile_rows, whole.rows - place.down * tile_rows);
    tile.columns = lesser(tile_columns, whole.columns - place.across * tile_columns);
    return tile;
  }
};

// A whole warp walks the groups, 32 at a time, and every lane gets the same answers.
//
// An end is clamped between the end before it and the axis's length, so no offsets can lead out of
// bounds. What lies past the last end is one more group, with no depth and no bias.
class GroupScheduler {
 public:
  // Finds the group that has tile `index`, if there is one. Indices may not fall.
  WF_DEVICE bool find(const GemmParams& p, int index, Group& group) {
    while (index >= tiles_so_far_) {
      if (groups_so_far_ > p.product.batches) return false;
      read_groups(p);
    }
    const int lane = warp_sum(own_end_tile_ <= index ? 1 : 0);
    group = describe(p, groups_so_far_ - kWarpSize + lane, isa::shuffle(own_begin_, lane),
                     isa::shuffle(own_end_, lane));
    group.first_tile = isa::shuffle(own_end_tile_, lane) - group.down * group.across;
    return true;
  }

 private:
  WF_DEVICE static int lane() { return isa::opaque(isa::thread_x()) % kWarpSize; }

  WF_DEVICE void read_groups(const GemmParams& p) {
    const Product& product = p.product;
    const int index = groups_so_far_ + lane();
    if (product.ragged != Ragged::kNone) {
      const int length = product.ragged == Ragged::kDepth  ? product.depth
                         : product.ragged == Ragged::kRows ? product.rows
                                                           : product.columns;
      const int before = isa::shuffle(own_end_, kWarpSize - 1);
      const int given = index < product.batches ? isa::load<int32_t>(product.ends + index) : length;
      own_end_ =
          warp_scan(clamped(given, before, length), [](int a, int b) { return greater(a, b); });
      const int neighbours = isa::shuffle(own_end_, greater(lane() - 1, 0));
      own_begin_ = lane() == 0 ? before : neighbours;
    }
    int tiles = 0;
    if (index < product.batches || has_zero_tail(product)) {
      const Group group = describe(p, index, own_begin_, own_end_);
      tiles = group.down * group.across;
    }
    own_end_tile_ = tiles_so_far_ + warp_scan(tiles, [](int a, int b) { return a + b; });
    tiles_so_far_ = isa::shuffle(own_end_tile_, kWarpSize - 1);
    groups_so_far_ += kWarpSize;
  }

  WF_DEVICE static bool has_zero_tail(const Product& product) {
    return !product.accumulate &&
           (product.ragged == Ragged::kRows || product.ragged == Ragged::kColumns);
  }

  WF_DEVICE static int even_share(int length, int tiles, int granule) {
    return round_up(ceil_div<unsigned>(length, greater(tiles, 1)), granule);
  }

  WF_DEVICE static Group describe(const GemmParams& p, int index, int begin, int end) {
    const GemmSchedule& schedule = p.schedule;
    const Product product = product_of(p, index);
    const bool tail = index >= p.product.batches;
    Group group = {.whole = {.batch = tail ? 0 : index,
                             .row = 0,
                             .column = 0,
                             .rows = product.rows,
                             .columns = product.columns,
                             .depth_begin = 0,
                             .depth_end = tail ? 0 : product.depth,
                             .part = GemmTile::kWhole,
                             .biased = !tail},
                   .first_tile = 0,
                   .down = schedule.down,
                   .across = schedule.across,
                   .tile_rows = schedule.tile_rows,
                   .tile_columns = schedule.tile_columns};
    if (product.ragged == Ragged::kRows) {
      group.whole.row = begin;
      group.whole.rows = end - begin;
      group.down = ceil_div<unsigned>(end - begin, schedule.tile_rows);
      group.tile_rows = even_share(end - begin, group.down, schedule.granule);
    } else if (product.ragged == Ragged::kColumns) {
      group.whole.column = begin;
      group.whole.columns = end - begin;
      group.across = ceil_div<unsigned>(end - begin, schedule.tile_columns);
      group.tile_columns = even_share(end - begin, group.across, schedule.granule);
    } else if (product.ragged == Ragged::kDepth) {
      group.whole.depth_begin = begin;
      group.whole.depth_end = end;
      if (begin == end && product.accumulate && product.bias.data == nullptr) group.down = 0;
    } else {
      group.down = ceil_div<unsigned>(product.rows, schedule.tile_rows);
      group.across = ceil_div<unsigned>(product.columns, schedule.tile_columns);
    }
    return group;
  }

  int groups_so_far_ = 0;
  int tiles_so_far_ = 0;
  int own_begin_ = 0;
  int own_end_ = 0;
  int own_end_tile_ = 0;
};

}  // namespace wavefit
