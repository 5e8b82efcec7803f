// Finds a workgroup's tile of a 4-bit GEMM whose tokens are divided among experts.
#pragma once

#include "ops/matmul/common/device/offsets.h"
#include "ops/matmul/gemm4/device/tile.h"

namespace wavefit {

// An exclusive scan over the workgroup, from 0. `scratch` has an int for each warp.
template <class Combine>
WF_DEVICE int exclusive_scan(int value, int scratch, const Combine& combine) {
  const int lane = isa::thread_x() % kWarpSize;
  const int warp = isa::thread_x() / kWarpSize;
  const int own = warp_scan(value, combine);
  if (lane == kWarpSize - 1) isa::store_shared(scratch + 4 * warp, own);
  isa::barrier();
  const int earlier =
      isa::shuffle(warp_scan(lane < warp ? isa::load_shared<int>(scratch + 4 * lane) : 0, combine),
                   kWarpSize - 1);
  const int neighbour = isa::shuffle(own, max(lane - 1, 0));
  return lane == 0 ? earlier : combine(earlier, neighbour);
}

// The experts' tiles of tokens form one sequence, along the grid's y. Thread g reads the end of
// expert g. The tokens past the last end come last.
//
// `tile` is find_tile's. It gets no rows if the sequence is shorter, or if the offsets are bad and
// so the result is NaN. `scratch` has 276 bytes.
template <int Tokens>
WF_DEVICE void move_to_expert(Gemm4Tile& tile, const Gemm4TileParams& p, int scratch) {
  const Gemm4Experts& experts = p.experts;
  const int own = isa::thread_x();
  const auto length = static_cast<int>(p.m);
  const int given = own < experts.count ? isa::load<int32_t>(experts.ends + own) : length;
  const int bounded = clamp(given, 0, length);
  const int begin = exclusive_scan(bounded, scratch, [](int a, int b) { return max(a, b); });
  const int size = max(bounded - begin, 0);
  // The same scan counts the bad offsets, in bits that no count of tiles reaches.
  constexpr int kOneBad = 1 << 20;
  const int before =
      exclusive_scan(ceil_div(size, Tokens) + (given < begin || given > length ? kOneBad : 0),
                     scratch + 128, [](int a, int b) { return a + b; });
  const int skipped = (isa::workgroup_y() - before % kOneBad) * Tokens;
  if (skipped >= 0 && (skipped < size || own == experts.count))
    isa::store_shared(scratch + 256, Vector<int, 4>{{own, begin + skipped, size - skipped}});
  if (own == experts.count) isa::store_shared(scratch + 272, before);
  isa::barrier();
  const auto found = isa::load_shared<Vector<int, 4>>(scratch + 256);
  if (isa::load_shared<int>(scratch + 272) >= kOneBad) {
    fill_with_nan({p.out.data, 0, p.out.row_stride, p.out.column_stride}, p.type, 0, length,
                  experts.rows, own, isa::thread_count());
    tile.rows = 0;
    return;
  }

  const bool exists = found[0] < experts.count;
  const int first_row = exists ? found[0] * experts.rows : 0;
  tile.expert = exists ? found[0] : Gemm4Tile::kNoExpert;
  tile.first_token = found[1];
  tile.tokens = min(found[2], Tokens);
  tile.first_row += tile.row_class.rows_before(first_row);
  tile.rows = min(tile.row_class.rows_before(first_row + experts.rows) - tile.first_row,
                  tile.tokens > 0 ? p.schedule.tile_rows : 0);
  if (!exists) tile.k_begin = tile.k_end;
}

}  // namespace wavefit
