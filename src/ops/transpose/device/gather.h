// The transpose for short axes, and for an innermost axis that stays in place.
//
// A tile spans as many axes as it takes to make long runs in both the input and the output. The
// input's runs are staged as they are. Each output word then gathers its elements from there, so
// global memory sees only wide accesses, however short the axes. Instructions are the limit, so one
// thread works out each run, and tables in shared memory pass it on.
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

  WF_DEVICE static void run(const Params& p) { GatherTranspose(p).move(); }

 private:
  static constexpr int kWordBytes = max(Bits / 8, 4);
  static constexpr int kWordElements = GatherTile::word_elements(Bits);
  static constexpr int kPlacesPerByte = Bits == 4 ? 2 : 1;
  static constexpr int kRowBytes = GatherTile::place_row_bytes(Bits);
  using Word = Words<kWordBytes / 4>;

  struct alignas(16) Run {
    uint8_t* start;
    int staged;  // its place
    int bytes;   // 0 if an edge tile lacks it
  };
  static_assert(sizeof(Run) == GatherTile::kRunBytes);

  WF_DEVICE explicit GatherTranspose(const Params& p)
      : p_(p), tile_(p.tile), base_(isa::shared_base()) {}

  WF_DEVICE void move() const {
    const TileOrigin origin = find_origin(p_);
    const uint8_t* in = p_.in + origin.in_offset;
    const int lead = static_cast<int>(reinterpret_cast<uintptr_t>(in) % 16) * kPlacesPerByte;
    fill_runs(tile_.in, tile_.in_runs(), origin, const_cast<uint8_t*>(in), lead);
    isa::barrier();
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    stage([&] {
      fill_runs(tile_.out, tile_.out_runs(), origin, p_.out + origin.out_offset, lead);
      fill_places();
    });
    isa::barrier();
    tile_.swizzle_shift == 0 ? store<false>() : store<true>();
  }

  [[nodiscard]] WF_DEVICE Run run_at(int table, unsigned index) const {
    return isa::load_shared<Run>(base_ + table + static_cast<int>(index) * GatherTile::kRunBytes);
  }

  // How much of the tile the tensor has, along an axis that it may end within.
  [[nodiscard]] WF_DEVICE int left_along(int edge, const TileOrigin& origin) const {
    const int64_t before = int64_t{origin.edge_tiles[edge]} * tile_.edge_extents[edge];
    return static_cast<int>(min(tile_.edge_sizes[edge] - before, tile_.edge_extents[edge]));
  }

  WF_DEVICE void fill_runs(const GatherTile::Side& side, int table, const TileOrigin& origin,
                           uint8_t* start, int lead) const {
    WF_NO_UNROLL
    for (int own = isa::thread_x(); own < side.run_count; own += kMaxThreads) {
      int first_left = left_along(0, origin);
      int second_left = left_along(1, origin);
      uint32_t index = own;
      const auto piece = static_cast<int>(side.pieces.take(index));
      const int before = piece * side.stretch;
      Run run = {start + piece * side.stretch_axis.step,
                 lead + before * side.stretch_axis.staged_step, 0};
      WF_NO_UNROLL
      for (int i = 0; i < side.runs.rank; ++i) {
        const GatherTile::Axis& axis = side.runs.axes[i];
        const auto digit = static_cast<int>(axis.extent.take(index));
        run.start += digit * axis.step;
        run.staged += digit * axis.staged_step;
        first_left -= axis.edge == 0 ? digit : 0;
        second_left -= axis.edge == 1 ? digit : 0;
      }
      const int edge = side.stretch_axis.edge;
      const int extent = edge == 0   ? first_left
                         : edge == 1 ? second_left
                                     : static_cast<int>(side.stretch_axis.extent.divisor);
      if (min(first_left, second_left) > 0)
        run.bytes = side.inner * clamp(extent - before, 0, side.stretch) * Bits / 8;
      isa::store_shared(base_ + table + own * GatherTile::kRunBytes, run);
    }
  }

  // The table has a row for each word of an output run, with the places of its elements and of all
  // but the last of the next word's. So a word that starts anywhere has its places in one row.
  WF_DEVICE void fill_places() const {
    WF_NO_UNROLL
    for (unsigned position = isa::thread_x(); position < tile_.out_elements();
         position += kMaxThreads) {
      int place = 0;
      uint32_t index = position;
      WF_NO_UNROLL
      for (int i = 0; i < tile_.out_inner.rank; ++i) {
        const GatherTile::Axis& axis = tile_.out_inner.axes[i];
        place += static_cast<int>(axis.extent.take(index)) * axis.staged_step;
      }
      place += static_cast<int>(index) * tile_.out.stretch_axis.staged_step;
      const int entry = place_entry(static_cast<int>(position));
      isa::store_shared(entry, place);
      if (position >= unsigned{kWordElements} && (position + 1) % kWordElements != 0)
        isa::store_shared(entry - kRowBytes + 4 * kWordElements, place);
    }
  }

  [[nodiscard]] WF_DEVICE int place_entry(int position) const {
    constexpr int kShift = kWordElements == 8 ? 3 : kWordElements / 2;
    return base_ + tile_.places() + (position >> kShift) * kRowBytes +
           4 * (position & (kWordElements - 1));
  }

  // `meanwhile` runs while the first vectors are on their way.
  template <class Meanwhile>
  WF_DEVICE void stage(const Meanwhile& meanwhile) const {
    constexpr int kInFlight = 5;
    constexpr int kNone = -1;
    const int count = tile_.in.run_count * tile_.in_vectors.divisor;
    WF_NO_UNROLL
    for (int first = 0; first < count; first += kInFlight * kMaxThreads) {
      Words<4> vectors[kInFlight];
      int staged[kInFlight];
      WF_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int item = first + i * kMaxThreads + isa::thread_x();
        staged[i] = kNone;
        if (item >= count) continue;
        uint32_t index = item;
        const int byte = 16 * static_cast<int>(tile_.in_vectors.take(index));
        const Run run = run_at(tile_.in_runs(), index);
        const int own = static_cast<unsigned>(run.staged) / kPlacesPerByte;
        const int skipped = byte - (own & 15);
        if (max(skipped, 0) >= run.bytes) continue;
        staged[i] = own + skipped;
        vectors[i] = p_.has_whole_vectors ? isa::load<Words<4>>(run.start + skipped)
                                          : load_clipped(run.start + skipped, p_.readable);
      }
      if (first == 0) meanwhile();
      WF_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (staged[i] != kNone) store_staged(staged[i], vectors[i]);
      }
    }
  }

  WF_DEVICE void store_staged(int offset, const Words<4>& vector) const {
    if (tile_.swizzle_shift == 0) return isa::store_shared(base_ + offset, vector);
    const auto words = bit_cast<Vector<Word, 16 / kWordBytes>>(vector);
    const unsigned own = GatherTile::swizzled(offset, tile_.swizzle_shift, kWordBytes);
    WF_UNROLL
    for (int i = 0; i < 16 / kWordBytes; ++i)
      isa::store_shared(base_ + static_cast<int>(own ^ i * kWordBytes), words[i]);
  }

  // So many elements of a run, from the one whose place is at `entry`.
  template <bool Swizzled, int Count>
  [[nodiscard]] WF_DEVICE Word gather(const Run& run, int entry) const {
    const int flip = Bits == 4 ? p_.nibble_flip : 0;
    Word word = {};
    WF_UNROLL
    for (int i = 0; i < Count; ++i) {
      const unsigned place = run.staged + isa::load_shared<int>(entry + 4 * i);
      const unsigned byte = place / kPlacesPerByte;
      const int address =
          base_ + static_cast<int>(Swizzled
                                       ? GatherTile::swizzled(byte, tile_.swizzle_shift, kWordBytes)
                                       : byte);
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
    const int own = static_cast<int>(isa::thread_x() % unsigned{kWarpSize}) * kWordBytes;
    WF_NO_UNROLL
    for (int index = isa::thread_x() / unsigned{kWarpSize}; index < tile_.out.run_count;
         index += kMaxThreads / kWarpSize) {
      const Run run = run_at(tile_.out_runs(), index);
      int byte =
          own - static_cast<int>(reinterpret_cast<uintptr_t>(run.start) % GatherTile::kSectorBytes);
      int entry = place_entry(position_of(byte));
      uint8_t* target = run.start + byte;
      WF_NO_UNROLL
      for (; byte <= run.bytes - kWordBytes; byte += kWarpSize * kWordBytes) {
        if (byte >= 0) isa::store(target, gather<Swizzled, kWordElements>(run, entry));
        entry += kWarpSize * kRowBytes;
        target += kWarpSize * kWordBytes;
      }
    }
    if constexpr (Bits < 32) {
      if (!tile_.has_whole_words) store_ends<Swizzled>();
    }
  }

  WF_DEVICE static int position_of(int byte) {
    return Bits <= 8 ? byte * (8 / min(Bits, 8))
                     : byte >> (Bits == 16   ? 1
                                : Bits == 32 ? 2
                                : Bits == 64 ? 3
                                             : 4);
  }

  // Stores what lies before each run's first whole word, and after its last.
  template <bool Swizzled>
  WF_DEVICE void store_ends() const {
    using Piece = std::conditional_t<Bits == 16, uint16_t, uint8_t>;
    constexpr unsigned kPieces = Bits == 16 ? 1 : 4;  // at each end
    const unsigned thread = isa::thread_x();
    const bool is_head = thread / kPieces % 2 == 0;
    WF_NO_UNROLL
    for (int index = thread / (2 * kPieces); index < tile_.out.run_count;
         index += kMaxThreads / (2 * kPieces)) {
      const Run run = run_at(tile_.out_runs(), index);
      const int head =
          min(static_cast<int>(-reinterpret_cast<uintptr_t>(run.start) % 4), run.bytes);
      const int byte =
          static_cast<int>(thread % kPieces) + (is_head ? 0 : head + ((run.bytes - head) & -4));
      if (byte >= (is_head ? head : run.bytes)) continue;
      const Word piece = gather<Swizzled, kPlacesPerByte>(run, place_entry(position_of(byte)));
      isa::store(run.start + byte, static_cast<Piece>(piece[0]));
    }
  }

  const Params& p_;
  const GatherTile& tile_;
  int base_;
};

}  // namespace wavefit
