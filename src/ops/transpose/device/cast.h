// Casts to FP8, and writes both layouts and the largest magnitude in one pass. It is the packed
// transpose of bytes, with a loader that makes those bytes and stores them on the way.
#pragma once

#include "ops/common/device/eight_bit.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/warp.h"
#include "ops/transpose/device/packed.h"
#include "ops/transpose/instances.h"

namespace wavefit {

// A ragged tile's rows would begin and end inside sectors of the untransposed output. So there each
// workgroup casts a flat share of that output instead, from rows that are in the cache for the
// tiles around it.
template <class T, bool Ragged>
struct CastTranspose {
  using Params = CastTransposeParams;
  static constexpr PackedTile kTile = packed_tile(8, Ragged);
  static constexpr int kMaxThreads = kTile.threads;
  static constexpr int kMinResident = (sizeof(T) == 2 ? 3 : 2) - (Ragged && sizeof(T) == 4 ? 1 : 0);

  struct Loader {
    static constexpr bool kRagged = Ragged;
    static constexpr int kSize = sizeof(T);
    using Loaded = Window<kSize, Ragged>;
    const Params& p;
    float scale;
    uint32_t amax = 0;

    template <bool Checked>
    WF_DEVICE void load(Loaded& loaded, int64_t offset, int wanted) const {
      if constexpr (Checked)
        return loaded.load_inner(p.in + offset * kSize, wanted * kSize, p.readable);
      loaded.template load<false>(p.in + offset * kSize, wanted * kSize, p.readable);
    }

    // The first `measured` elements count towards the largest magnitude.
    WF_DEVICE Words<4> round(const Loaded& loaded, int measured) {
      float values[16];
      WF_UNROLL
      for (int i = 0; i < 16; ++i) {
        const float value = element_of<T>(loaded[i / kVectorElements<T>], i % kVectorElements<T>);
        if (i < measured) amax = max(amax, magnitude_bits(value));
        values[i] = value * scale;
      }
      return round_to_8bit(values, p.format);
    }

    template <bool Checked>
    WF_DEVICE Words<4> finish(Loaded& loaded, int64_t offset, int wanted) {
      if constexpr (Checked) loaded.load_ends(p.in + offset * kSize, wanted * kSize, p.readable);
      const Words<4> vector = round(loaded, Ragged ? 0 : 16);
      if constexpr (!Ragged && Checked) isa::store_if(wanted > 0, p.plain + offset, vector);
      if constexpr (!Ragged && !Checked) isa::store(p.plain + offset, vector);
      return vector;
    }

    WF_DEVICE void cast_share() {
      const auto lead = static_cast<int>(reinterpret_cast<uintptr_t>(p.plain) % kHaloBytes);
      const int64_t first = (int64_t{p.first_tile} + isa::workgroup_x()) * p.share - lead;
      WF_NO_UNROLL
      for (int64_t start = first + 16 * isa::thread_x(); start < min(first + p.share, p.count);
           start += 16 * kMaxThreads) {
        const int64_t offset = max(start, 0);
        const auto wanted = static_cast<int>(min(start + 16, p.count) - offset);
        Loaded loaded;
        loaded.template load<true>(p.in + offset * kSize, wanted * kSize, p.readable);
        const Words<4> vector = round(loaded, wanted);
        if (wanted > 0) store_anywhere(p.plain + offset, vector, wanted);
      }
    }
  };

  WF_DEVICE static void run(const Params& p) {
    const PackedTileMover<kTile> mover(p);
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    Loader loader = {p, p.scale_address == nullptr ? p.scale : isa::load<float>(p.scale_address)};
    mover.stage(loader);
    mover.store();
    if constexpr (Ragged) loader.cast_share();
    const uint32_t amax = workgroup_max<kMaxThreads / kWarpSize>(
        loader.amax, isa::shared_base() + kTile.shared_bytes());
    if (isa::thread_x() == 0) isa::atomic_max(p.amax, amax);
  }
};

// The maximum starts from zero, and there is no scratch memory to keep one in.
struct ClearWord {
  using Params = ClearParams;
  static constexpr int kMaxThreads = kWarpSize;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    isa::pdl_wait();
    if (isa::thread_x() == 0) isa::store(p.word, 0U);
  }
};

template <CastVariant V>
using CastKernel = CastTranspose<Storage<V.type>, V.ragged>;

}  // namespace wavefit
