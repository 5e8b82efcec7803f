// The packed transpose.
//
// Narrow elements travel as 32-bit words. A thread loads a vector from as many rows as a word has
// elements, transposes those squares in registers, and writes whole words to shared memory. After
// a barrier, the columns leave as vectors.
#pragma once

#include "ops/common/device/unaligned.h"
#include "ops/transpose/device/walk.h"

namespace wavefit {

// Transposes the square whose rows are these words, by swapping ever smaller blocks.
template <int Rows>
WF_DEVICE void transpose_square(uint32_t (&words)[Rows]) {
  WF_UNROLL
  for (int distance = Rows / 2, bits = 16; distance > 0; distance /= 2, bits /= 2) {
    WF_UNROLL
    for (int i = 0; i < Rows; ++i) {
      if ((i & distance) != 0) continue;
      const uint32_t a = words[i];
      const uint32_t b = words[i + distance];
      if (bits == 4) {
        words[i] = (a & 0x0F0F0F0FU) | (b << 4 & 0xF0F0F0F0U);
        words[i + distance] = (a >> 4 & 0x0F0F0F0FU) | (b & 0xF0F0F0F0U);
      } else {
        words[i] = isa::permute_bytes(a, b, bits == 16 ? 0x5410 : 0x6240);
        words[i + distance] = isa::permute_bytes(a, b, bits == 16 ? 0x7632 : 0x7351);
      }
    }
  }
}

// One workgroup's tile. A Loader gives it vectors: kRagged, `Loaded`, load<Checked>() and
// finish<Checked>().
template <PackedTile Tile>
class PackedTileMover {
 public:
  WF_DEVICE explicit PackedTileMover(const PackedTransposeParams& p)
      : p_(p),
        origin_(find_origin(p)),
        halo_bytes_(Tile.ragged ? p.matrix.halo_bytes : 0),
        halo_rows_(halo_bytes_ * 8 / Tile.bits),
        first_row_(int64_t{origin_.edge_tiles[0]} * (Tile.rows() - halo_rows_) - halo_rows_),
        rows_(static_cast<int>(min(p.matrix.rows - first_row_, Tile.rows()))),
        columns_left_(p.matrix.columns - int64_t{origin_.edge_tiles[1]} * Tile.columns()),
        group_(static_cast<unsigned>(isa::thread_x()) / kGroupThreads),
        lane_(static_cast<unsigned>(isa::thread_x()) % kGroupThreads),
        base_(isa::shared_base()) {
    if constexpr (Tile.spans) fill_starts();
  }

  // A ragged loader reads a little to either side, which is safe away from a row's ends.
  template <class Loader>
  WF_DEVICE void stage(Loader& loader) const {
    const bool inside =
        !Loader::kRagged ||
        (origin_.edge_tiles[1] > 0 && columns_left_ >= Tile.columns() + Tile.vector_elements());
    if (works()) is_full() && inside ? stage<false>(loader) : stage<true>(loader);
  }

  WF_DEVICE void store() const {
    isa::barrier();
    if (!works()) return;
    if (Tile.ragged && halo_bytes_ > 0)
      return is_full() ? store<false, true>() : store<true, true>();
    is_full() ? store<false, false>() : store<true, false>();
  }

 private:
  static constexpr unsigned kGroups = Tile.groups;
  static constexpr int kWordRows = Tile.word_elements();
  static constexpr int kWordBytes = Tile.word_bytes();
  // In one pass a group covers a panel of four rows of words, or of four columns.
  static constexpr int kPassRows = kGroupThreads / kPanelVectors;
  static constexpr int kLoadPasses =
      Tile.in_panels * Tile.rows() / kWordRows / kPassRows / Tile.groups;
  static constexpr int kStorePasses = Tile.out_panels * Tile.columns() / kPassRows / Tile.groups;

  [[nodiscard]] WF_DEVICE bool works() const {
    return Tile.groups * kGroupThreads == Tile.threads || group_ < kGroups;
  }
  [[nodiscard]] WF_DEVICE bool is_full() const {
    return (!Tile.ragged || first_row_ >= 0) && rows_ == Tile.rows() &&
           columns_left_ >= Tile.columns();
  }

  struct ThreadCoords {
    unsigned outer;
    unsigned byte;
  };

  template <int Panels>
  [[nodiscard]] WF_DEVICE ThreadCoords coords(int pass) const {
    static_assert(Tile.groups % Panels == 0);
    return {(pass * (Tile.groups / Panels) + group_ / Panels) * kPassRows + lane_ / kPanelVectors,
            group_ % Panels * kPanelBytes + lane_ % kPanelVectors * 16};
  }

  [[nodiscard]] WF_DEVICE int columns() const {
    return static_cast<int>(min(columns_left_, Tile.columns()));
  }

  WF_DEVICE void fill_starts() const {
    static_assert(Tile.rows() + Tile.columns() <= Tile.threads);
    const int thread = isa::thread_x();
    if (thread < Tile.rows()) {
      isa::store_shared(base_ + Tile.row_starts() + 8 * thread,
                        start_of(p_.matrix.row_axes, static_cast<uint32_t>(first_row_) + thread));
    } else if (thread < Tile.rows() + Tile.columns()) {
      isa::store_shared(base_ + Tile.row_starts() + 8 * thread,
                        start_of(p_.matrix.column_axes,
                                 origin_.edge_tiles[1] * Tile.columns() + thread - Tile.rows()));
    }
    isa::barrier();
  }

  WF_DEVICE static int64_t start_of(const AxisSpan& span, uint32_t index) {
    int64_t start = 0;
    WF_NO_UNROLL
    for (int i = 0; i + 1 < span.rank; ++i) start += span.sizes[i].take(index) * span.steps[i];
    return start + index * span.steps[span.rank - 1];
  }

  // In bytes from the origin, in the input and in the output.
  [[nodiscard]] WF_DEVICE int64_t row_start(int row) const {
    if (Tile.spans) return isa::load_shared<int64_t>(base_ + Tile.row_starts() + 8 * row);
    return (row - halo_rows_) * p_.matrix.row_axes.steps[0];
  }
  [[nodiscard]] WF_DEVICE int64_t column_start(unsigned column) const {
    if (Tile.spans) return isa::load_shared<int64_t>(base_ + Tile.column_starts() + 8 * column);
    return column * p_.matrix.column_axes.steps[0];
  }

  // Swapping the rows, and the columns, of each pair turns one nibble order into the other.
  [[nodiscard]] WF_DEVICE unsigned flipped(unsigned index) const {
    return Tile.bits == 4 ? index ^ p_.nibble_flip : index;
  }

  template <bool Checked, class Loader>
  WF_DEVICE void stage(Loader& loader) const {
    const auto row_of = [&](int pass, int i) -> int {
      return coords<Tile.in_panels>(pass).outer * kWordRows + flipped(i);
    };
    const int byte = coords<Tile.in_panels>(0).byte;
    const auto offset_of = [&](int row) { return origin_.in_offset + row_start(row) + byte; };
    const auto wanted = [&](int row) {
      if (!Checked) return 16;
      return row < rows_ && first_row_ + row >= 0 ? min(columns() * Tile.bits / 8 - byte, 16) : 0;
    };
    typename Loader::Loaded loaded[kLoadPasses][kWordRows];
    WF_UNROLL
    for (int pass = 0; pass < kLoadPasses; ++pass) {
      WF_UNROLL
      for (int i = 0; i < kWordRows; ++i) {
        const int row = row_of(pass, i);
        loader.template load<Checked>(loaded[pass][i], offset_of(row), wanted(row));
      }
    }
    WF_UNROLL
    for (int pass = 0; pass < kLoadPasses; ++pass) {
      Words<4> vectors[kWordRows];
      WF_UNROLL
      for (int i = 0; i < kWordRows; ++i) {
        // Opaque, or a checked load would keep its address until here.
        const int row = Checked && Loader::kRagged ? isa::opaque(row_of(pass, i)) : row_of(pass, i);
        vectors[i] = loader.template finish<Checked>(loaded[pass][i], offset_of(row), wanted(row));
      }
      share(vectors, coords<Tile.in_panels>(pass));
    }
  }

  WF_DEVICE void share(const Words<4> (&vectors)[kWordRows], ThreadCoords from) const {
    const int first = base_ + Tile.staged(from.byte * 8 / Tile.bits, from.outer * kWordBytes);
    WF_UNROLL
    for (int word = 0; word < 16 / kWordBytes; ++word) {
      if constexpr (kWordBytes == 8) {
        isa::store_shared(first + word * kPanelBytes,
                          Words<2>{{vectors[0][2 * word], vectors[0][2 * word + 1]}});
      } else {
        uint32_t square[kWordRows];
        WF_UNROLL
        for (int i = 0; i < kWordRows; ++i) square[i] = vectors[i][word];
        transpose_square(square);
        WF_UNROLL
        for (int i = 0; i < kWordRows; ++i) {
          isa::store_shared(first + flipped(word * kWordRows + i) * kPanelBytes, square[i]);
        }
      }
    }
  }

  template <bool Checked, bool HasHalo>
  WF_DEVICE void store() const {
    const int end = rows_ * Tile.bits / 8;
    WF_UNROLL_BY(HasHalo && Checked ? 1 : kStorePasses)
    for (int pass = 0; pass < kStorePasses; ++pass) {
      const ThreadCoords to = coords<Tile.out_panels>(pass);
      const auto staged = [&](unsigned byte) {
        return isa::load_shared<Words<4>>(base_ + Tile.staged(to.outer, byte));
      };
      uint8_t* target = p_.out + origin_.out_offset + column_start(to.outer) + to.byte;
      const bool present = !Checked || static_cast<int>(to.outer) < columns();
      if constexpr (HasHalo) {
        // The column starts `lead` bytes early, on a boundary, and the halo makes up for that.
        if (!present || static_cast<int>(to.byte) >= Tile.out_panels * kPanelBytes - kHaloBytes)
          continue;
        const int lead =
            static_cast<int>(reinterpret_cast<uintptr_t>(target - to.byte)) & (kHaloBytes - 1);
        const int byte = to.byte + kHaloBytes - lead;
        const Words<4> vector =
            shift_bytes(staged(byte & ~15), staged((byte + 15) & ~15), byte % 16);
        if constexpr (Checked) {
          store_part(target - lead, vector, (first_row_ < 0 ? kHaloBytes : 0) - byte, end - byte);
        } else {
          isa::store(target - lead, vector);
        }
      } else if constexpr (Checked) {
        isa::store_if(present && static_cast<int>(to.byte) < end, target, staged(to.byte));
      } else {
        isa::store(target, staged(to.byte));
      }
    }
  }

  const PackedTransposeParams& p_;
  TileOrigin origin_;
  int halo_bytes_;
  int halo_rows_;
  int64_t first_row_;  // counting the halo, so negative in the first tile
  int rows_;
  int64_t columns_left_;
  unsigned group_;
  unsigned lane_;
  int base_;
};

template <PackedTile Tile>
struct PackedTranspose {
  using Params = PackedTransposeParams;
  static constexpr int kMaxThreads = Tile.threads;
  static constexpr int kMinResident = Tile.bits == 4 ? 2 : 4;

  template <bool Ragged>
  struct Loader {
    static constexpr bool kRagged = Ragged;
    using Loaded = Window<1, Ragged>;
    const Params& p;

    template <bool Checked>
    WF_DEVICE void load(Loaded& loaded, int64_t offset, int wanted) const {
      if constexpr (Checked) return loaded.load_inner(p.in + offset, wanted, p.readable);
      loaded.template load<false>(p.in + offset, wanted, p.readable);
    }

    template <bool Checked>
    [[nodiscard]] WF_DEVICE Words<4> finish(Loaded& loaded, int64_t offset, int wanted) const {
      if constexpr (Checked) loaded.load_ends(p.in + offset, wanted, p.readable);
      return loaded[0];
    }
  };

  WF_DEVICE static void run(const Params& p) {
    const PackedTileMover<Tile> mover(p);
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    const Loader<Tile.ragged> any = {p};
    const Loader<false> aligned = {p};
    Tile.ragged && !p.matrix.aligned_inputs ? mover.stage(any) : mover.stage(aligned);
    mover.store();
  }
};

}  // namespace wavefit
