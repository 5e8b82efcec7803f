// Keeps a GemmTile in shared memory while the main loop needs every register.
#pragma once

#include "ops/matmul/common/device/tile.h"
#include "ops/matmul/portable/config.h"

namespace wavefit::portable {

class SavedTile {
 public:
  SavedTile() = default;  // for a kernel that never calls get()

  // The whole workgroup calls this, and passes a barrier before it calls get().
  WF_DEVICE SavedTile(const GemmTile& tile, int address) : address_(address) {
    if (isa::opaque(isa::thread_x()) != 0) return;
    isa::store_shared(address, Int4{{tile.batch, tile.row, tile.column, tile.rows}});
    isa::store_shared(address + 16, Int4{{tile.columns, tile.k_begin, tile.k_end, tile.partial}});
    isa::store_shared(address + 32, tile.biased ? 1 : 0);
  }

  [[nodiscard]] WF_DEVICE GemmTile get() const {
    const auto first = isa::load_shared<Int4>(address_);
    const auto second = isa::load_shared<Int4>(address_ + 16);
    const bool biased = isa::load_shared<int>(address_ + 32) != 0;
    return {first[0],  first[1],  first[2],  first[3], second[0],
            second[1], second[2], second[3], biased};
  }

 private:
  using Int4 = Vector<int, 4>;
  static_assert(sizeof(GemmTile) == 36 && sizeof(GemmTile) <= kSavedTileBytes);

  int address_ = 0;
};

// Tells the compiler that the tile is uniform across the wave.
WF_DEVICE GemmTile uniform(const GemmTile& tile) {
  const auto same = [](int field) { return isa::wave_uniform(field); };
  return {same(tile.batch), same(tile.row),     same(tile.column),
          same(tile.rows),  same(tile.columns), same(tile.k_begin),
          same(tile.k_end), same(tile.partial), same(tile.biased ? 1 : 0) != 0};
}

}  // namespace wavefit::portable
