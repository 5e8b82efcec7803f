// The transpose for short axes, and for an innermost axis that stays in place.
//
// A tile spans as many axes as it takes to make long runs in both the input and the output. The
// input's runs are staged as they are. Each output word then gathers its elements from there, so
// global memory sees only wide accesses, however short the axes. All tiles are alike, so tables in
// shared memory hold what would take divisions.
#pragma once

#include <type_traits>

#include "ops/common/device/unaligned.h"
#include "ops/transpose/device/walk.h"

namespace wavefit {

template <int Bits>
class GatherTranspose {
 public:
  using Params = GatherTransposeParams;
  static constexpr int kMaxThreads = GatherTile::kThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    fill_tables(p.tile, base);
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    WF_NO_UNROLL
    for (uint64_t index = isa::workgroup_x(); index < p.tile.tiles; index += isa::grid_x()) {
      const GatherTranspose tile(p, static_cast<uint32_t>(index), base);
      isa::barrier();
      tile.stage();
      isa::barrier();
      p.tile.swizzle_shift == 0 ? tile.template store<false>() : tile.template store<true>();
    }
  }

 private:
  static constexpr int kWordBytes = max(Bits / 8, 4);
  static constexpr int kWordElements = max(32 / Bits, 1);
  static constexpr int kPlacesPerByte = Bits == 4 ? 2 : 1;
  using Word = Words<kWordBytes / 4>;
  using Run = GatherTile::Run;

  WF_DEVICE GatherTranspose(const Params& p, uint32_t index, int base)
      : p_(p), tile_(p.tile), origin_(find_origin(p.walk, index)), base_(base) {
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t left =
          tile_.edge_sizes[i] - int64_t{origin_.edge_tiles[i]} * tile_.edge_extents[i];
      edge_lengths_[i] = static_cast<int>(min(left, tile_.edge_extents[i]));
    }
  }

  WF_DEVICE static Run locate(const GatherTile::Axes& axes, uint32_t index) {
    Run run = {};
    WF_NO_UNROLL
    for (int i = 0; i < axes.rank; ++i) {
      const GatherTile::Axis& axis = axes.axes[i];
      const uint32_t digit = axis.extent.take(index);
      run.offset += digit * axis.step;
      run.staged += digit * axis.staged_step;
      if (axis.edge == 0) run.edge_places[0] += digit * axis.edge_step;
      if (axis.edge == 1) run.edge_places[1] += digit * axis.edge_step;
    }
    return run;
  }

  WF_DEVICE static Run run_of(const GatherTile::Side& side, uint32_t index) {
    Run run = locate(side.runs, index);
    const auto before = static_cast<int>(side.pieces.take(index)) * side.stretch;
    run.stretch = static_cast<uint16_t>(min(side.extent - before, side.stretch));
    return run;
  }

  // Where the table has the place of an element of an output run. The lanes of a warp read the
  // same element of neighbouring words, so those lie together.
  WF_DEVICE static int place_entry(int position) {
    constexpr int kShift = kWordElements == 8 ? 3 : kWordElements / 2;
    return 4 * ((position & (kWordElements - 1)) * (GatherTile::kMaxRunElements / kWordElements) +
                (position >> kShift));
  }

  WF_DEVICE static void fill_tables(const GatherTile& tile, int base) {
    const auto fill = [](int count, const auto& store) {
      WF_NO_UNROLL
      for (int i = isa::thread_x(); i < count; i += kMaxThreads) store(i);
    };
    fill(tile.in.run_count,
         [&](int i) { isa::store_shared(base + tile.in_runs() + 16 * i, run_of(tile.in, i)); });
    fill(tile.out.run_count,
         [&](int i) { isa::store_shared(base + tile.out_runs() + 16 * i, run_of(tile.out, i)); });
    fill(tile.out.inner * tile.out.stretch, [&](int i) {
      isa::store_shared(base + tile.places() + place_entry(i), int{locate(tile.out_run, i).staged});
    });
  }

  // Of a run that this tile may have only in part, or not at all.
  [[nodiscard]] WF_DEVICE int bytes_of(const GatherTile::Side& side, const Run& run) const {
    const int left[] = {edge_lengths_[0] - run.edge_places[0],
                        edge_lengths_[1] - run.edge_places[1]};
    const int stretch = side.stretch_edge == 0   ? left[0]
                        : side.stretch_edge == 1 ? left[1]
                                                 : side.stretch;
    const unsigned elements = side.inner * min(stretch, run.stretch);
    return min(left[0], left[1]) > 0 ? static_cast<int>(elements * Bits / 8) : 0;
  }

  [[nodiscard]] WF_DEVICE int lead() const {
    return static_cast<int>((reinterpret_cast<uintptr_t>(p_.in) + origin_.in_offset) % 16);
  }

  WF_DEVICE void stage() const {
    constexpr int kInFlight = 4;
    constexpr int kNone = -1;
    const uint8_t* in = p_.in + origin_.in_offset - lead();
    const int count = tile_.in.run_count * tile_.in_vectors.divisor;
    WF_NO_UNROLL
    for (int first = isa::thread_x(); first < count; first += kInFlight * kMaxThreads) {
      Words<4> vectors[kInFlight];
      int staged[kInFlight];
      WF_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        uint32_t index = min(first + i * kMaxThreads, count - 1);
        const int byte = 16 * tile_.in_vectors.take(index);
        const auto run = isa::load_shared<Run>(base_ + tile_.in_runs() + 16 * index);
        const int start = static_cast<unsigned>(run.staged) / kPlacesPerByte + lead();
        const int bytes = bytes_of(tile_.in, run);
        const bool wanted =
            bytes > 0 && byte < (start & 15) + bytes && first + i * kMaxThreads < count;
        staged[i] = wanted ? (start & -16) + byte : kNone;
        if (wanted)
          vectors[i] = load_clipped(in + run.offset + (lead() - (start & 15) + byte), p_.readable);
      }
      WF_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (staged[i] == kNone) continue;
        if (tile_.swizzle_shift == 0) {
          isa::store_shared(base_ + staged[i], vectors[i]);
          continue;
        }
        const auto words = bit_cast<Vector<Word, 16 / kWordBytes>>(vectors[i]);
        const unsigned own = GatherTile::swizzled(staged[i], tile_.swizzle_shift, kWordBytes);
        WF_UNROLL
        for (int w = 0; w < 16 / kWordBytes; ++w)
          isa::store_shared(base_ + static_cast<int>(own ^ w * kWordBytes), words[w]);
      }
    }
  }

  // So many elements of a run that is staged at `first`. `entry` gives each one's in the table.
  template <bool Swizzled, int Count, class Entry>
  [[nodiscard]] WF_DEVICE Word gather(int first, const Entry& entry) const {
    const int flip = Bits == 4 ? p_.nibble_flip : 0;
    Word word = {};
    WF_UNROLL
    for (int i = 0; i < Count; ++i) {
      const unsigned place = first + isa::load_shared<int>(entry(i));
      const unsigned byte = place / kPlacesPerByte;
      const int address = Swizzled
                              ? base_ + GatherTile::swizzled(byte, tile_.swizzle_shift, kWordBytes)
                              : base_ + byte;
      if constexpr (Bits >= 32) {
        word = isa::load_shared<Word>(address);
      } else {
        uint32_t value =
            isa::load_shared<std::conditional_t<Bits == 16, uint16_t, uint8_t>>(address);
        if constexpr (Bits == 4) value = value >> (place % 2 ^ flip) * 4 & 15;
        word[0] += value << (i ^ flip) * Bits;
      }
    }
    return word;
  }

  // A warp takes a run. Its stores start on sectors, since a sector that is written in two parts
  // takes far longer.
  template <bool Swizzled>
  WF_DEVICE void store() const {
    const int lane = static_cast<int>(isa::thread_x() % unsigned{kWarpSize});
    const int places = base_ + tile_.places();
    WF_NO_UNROLL
    for (int index = isa::thread_x() / unsigned{kWarpSize}; index < tile_.out.run_count;
         index += kMaxThreads / kWarpSize) {
      const auto run = isa::load_shared<Run>(base_ + tile_.out_runs() + 16 * index);
      const int bytes = bytes_of(tile_.out, run);
      const int first = run.staged + lead() * kPlacesPerByte;
      uint8_t* start = p_.out + origin_.out_offset + run.offset;
      const int early =
          static_cast<int>(reinterpret_cast<uintptr_t>(start) % GatherTile::kSectorBytes);
      int byte = kWordBytes * lane - early;
      int entries[kWordElements];
      WF_UNROLL
      for (int i = 0; i < kWordElements; ++i)
        entries[i] = places + place_entry(position_of(byte) + i);
      WF_UNROLL_BY(2)
      for (int further = 0; byte + kWordBytes <= bytes;
           byte += kWarpSize * kWordBytes, further += 4 * kWarpSize) {
        if (byte < 0) continue;
        isa::store(start + byte, gather<Swizzled, kWordElements>(
                                     first, [&](int i) { return entries[i] + further; }));
      }
      if constexpr (Bits < 32) {
        if ((early | bytes) % 4 != 0) store_ends<Swizzled>(start, bytes, first, lane);
      }
    }
  }

  WF_DEVICE static int position_of(int byte) {
    if constexpr (Bits <= 8) {
      return byte * (8 / Bits);
    } else {
      return byte >> (Bits == 16 ? 1 : Bits == 32 ? 2 : Bits == 64 ? 3 : 4);
    }
  }

  // Stores what lies before a run's first whole word, and after its last.
  template <bool Swizzled>
  WF_DEVICE void store_ends(uint8_t* start, int bytes, int first, int lane) const {
    using Piece = std::conditional_t<Bits == 16, uint16_t, uint8_t>;
    constexpr int kPieces = 4 / sizeof(Piece);
    const int head = static_cast<int>(-reinterpret_cast<uintptr_t>(start) % 4);
    const int tail = head + (max(bytes - head, 0) & -4);
    const int byte = lane % kPieces * int{sizeof(Piece)} + (lane < kPieces ? 0 : tail);
    if (lane >= 2 * kPieces || byte >= (lane < kPieces ? min(head, bytes) : bytes)) return;
    const Word piece = gather<Swizzled, kPlacesPerByte>(
        first, [&](int i) { return base_ + tile_.places() + place_entry(position_of(byte) + i); });
    isa::store(start + byte, static_cast<Piece>(piece[0]));
  }

  const Params& p_;
  const GatherTile& tile_;
  TileOrigin origin_;
  int base_;
  int edge_lengths_[2];
};

}  // namespace wavefit
