// The transpose for short axes, and for an innermost axis that stays in place.
//
// A tile spans as many axes as it takes to make long runs in both the input and the output. The
// input's runs are staged as they are. Each output word then gathers its elements from there, so
// global memory sees only wide accesses, however short the axes.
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
  static constexpr int kWordElements = max(32 / Bits, 1);
  using Word = Words<kWordBytes / 4>;

  // Where a run starts, on its own side and in shared memory. Edge tiles lack some runs.
  struct alignas(16) Run {
    int64_t offset;
    int staged;
    int present;
  };

  WF_DEVICE explicit GatherTranspose(const Params& p)
      : p_(p), tile_(p.tile), origin_(find_origin(p)), base_(isa::shared_base()) {
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t left =
          tile_.edge_sizes[i] - int64_t{origin_.edge_tiles[i]} * tile_.edge_extents[i];
      edge_lengths_[i] = static_cast<uint32_t>(min(left, tile_.edge_extents[i]));
    }
  }

  WF_DEVICE void move() const {
    fill_tables();
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    tile_.in.aligned ? stage<false>() : stage<true>();
    isa::barrier();
    tile_.out.inner.divisor == 1 ? store<false>() : store<true>();
  }

  [[nodiscard]] WF_DEVICE uint32_t length(const GatherTile::Axis& axis) const {
    if (axis.edge == GatherTile::kNoEdge) return axis.extent.divisor;
    return axis.edge == 0 ? edge_lengths_[0] : edge_lengths_[1];
  }

  [[nodiscard]] WF_DEVICE int run_bytes(const GatherTile::Side& side) const {
    return static_cast<int>(side.inner.divisor * length(side.stretch) * Bits / 8);
  }

  [[nodiscard]] WF_DEVICE Run locate(const GatherTile::Axes& axes, uint32_t index) const {
    Run run = {0, 0, 1};
    WF_NO_UNROLL
    for (int i = 0; i < axes.rank; ++i) {
      const GatherTile::Axis& axis = axes.axes[i];
      const uint32_t digit = axis.extent.take(index);
      run.offset += digit * axis.step;
      run.staged += digit * axis.staged_step;
      if (digit >= length(axis)) run.present = 0;
    }
    if (index > 0) run.present = 0;
    return run;
  }

  WF_DEVICE void fill_tables() const {
    const int thread = isa::thread_x();
    if (thread < tile_.out.run_count) {
      isa::store_shared(base_ + GatherTile::kRunTable + 16 * thread,
                        locate(tile_.out.runs, thread));
    }
    WF_NO_UNROLL
    for (uint32_t i = thread; i < tile_.out.inner.divisor; i += kMaxThreads) {
      isa::store_shared(base_ + GatherTile::kInnerTable + 4 * i, locate(tile_.out_inner, i).staged);
    }
  }

  template <bool Ragged>
  WF_DEVICE void stage() const {
    const int bytes = run_bytes(tile_.in);
    Window<1, Ragged> loaded[GatherTile::kVectors];
    WF_UNROLL
    for (int i = 0; i < GatherTile::kVectors; ++i) {
      uint32_t index = i * kMaxThreads + isa::thread_x();
      const int byte = 16 * tile_.in.accesses.take(index);
      const Run run = locate(tile_.in.runs, index);
      loaded[i].template load<true>(p_.in + origin_.in_offset + run.offset + byte,
                                    run.present != 0 ? min(bytes - byte, 16) : 0, p_.readable);
    }
    WF_UNROLL
    for (int i = 0; i < GatherTile::kVectors; ++i) {
      const auto words = bit_cast<Vector<Word, 16 / kWordBytes>>(loaded[i][0]);
      const int first = GatherTile::staged(16 * (i * kMaxThreads + isa::thread_x()), kWordBytes);
      WF_UNROLL
      for (int w = 0; w < 16 / kWordBytes; ++w)
        isa::store_shared(base_ + (first ^ w * kWordBytes), words[w]);
    }
  }

  // Where element `position` of an output run is staged.
  template <bool HasInner>
  [[nodiscard]] WF_DEVICE unsigned element_of(const Run& run, uint32_t position) const {
    int staged = run.staged;
    if constexpr (HasInner) {
      staged += isa::load_shared<int>(base_ + GatherTile::kInnerTable +
                                      4 * tile_.out.inner.take(position));
    }
    return staged + position * tile_.out.stretch.staged_step;
  }

  // The word at `byte` of a run. One that sticks out of the run repeats its first or last element.
  template <bool HasInner, bool SticksOut>
  [[nodiscard]] WF_DEVICE Word gather(const Run& run, int byte, int bytes) const {
    const auto address = [&](unsigned element) {
      return base_ + GatherTile::staged(element * Bits / 8, kWordBytes);
    };
    if constexpr (Bits >= 32) {
      return isa::load_shared<Word>(
          address(element_of<HasInner>(run, static_cast<unsigned>(byte) / kWordBytes)));
    } else {
      using Element = std::conditional_t<Bits == 16, uint16_t, uint8_t>;
      const int flip = Bits == 4 ? p_.nibble_flip : 0;
      uint32_t word = 0;
      WF_UNROLL
      for (int i = 0; i < kWordElements; ++i) {
        int position = (Bits == 16 ? byte >> 1 : byte * (8 / Bits)) + (i ^ flip);
        if constexpr (SticksOut) position = clamp(position, 0, bytes * 8 / Bits - 1);
        const unsigned element = element_of<HasInner>(run, position);
        uint32_t value = isa::load_shared<Element>(address(element));
        if constexpr (Bits == 4) value = value >> (element % 2 ^ flip) * 4 & 15;
        word |= value << i * Bits;
      }
      return {{word}};
    }
  }

  template <bool HasInner>
  WF_DEVICE void store() const {
    const int bytes = run_bytes(tile_.out);
    const int words = tile_.out.run_count * tile_.out.accesses.divisor;
    WF_UNROLL_BY(2)
    for (int item = isa::thread_x(); item < words; item += kMaxThreads) {
      uint32_t index = item;
      int byte = kWordBytes * tile_.out.accesses.take(index);
      const auto run = isa::load_shared<Run>(base_ + GatherTile::kRunTable + 16 * index);
      uint8_t* start = p_.out + origin_.out_offset + run.offset;
      if constexpr (Bits < 32) byte -= static_cast<int>(reinterpret_cast<uintptr_t>(start) % 4);
      if (run.present == 0 || byte >= bytes) continue;
      if (Bits >= 32 || (byte >= 0 && byte + 4 <= bytes)) {
        isa::store_if(true, start + byte, gather<HasInner, false>(run, byte, bytes));
      } else {
        store_part(start + byte, gather<HasInner, true>(run, byte, bytes)[0], -byte, bytes - byte);
      }
    }
  }

  const Params& p_;
  const GatherTile& tile_;
  TileOrigin origin_;
  int base_;
  uint32_t edge_lengths_[2];
};

}  // namespace wavefit
