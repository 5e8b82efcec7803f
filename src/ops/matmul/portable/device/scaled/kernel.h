// The kernel for 8-bit or preshuffled weights that sm_80 and AMD's GPUs share.
#pragma once

#include "ops/matmul/portable/device/find_tile.h"
#include "ops/matmul/portable/device/scaled/epilogue.h"
#include "ops/matmul/portable/device/scaled/main_loop.h"

namespace wavefit {
namespace scaled {

template <ScaledShape S>
struct Gemm {
  using Params = GemmParams;
  static constexpr int kMaxThreads = S.threads();
  static constexpr int kMinResident = S.min_resident();

  WF_DEVICE static void run(const Params& params) {
    if constexpr (S.is_built()) {
      constexpr int kSavedTile = S.saved_tile();
      const Params& p = isa::reread(params);
      const int shared = isa::shared_base();
      isa::pdl_wait();
      isa::pdl_launch_dependents();
      GroupScheduler<> groups;
      WF_NO_UNROLL
      for (unsigned work_tile = portable::first_work_tile(p, kMaxThreads);;
           work_tile += isa::grid_x()) {
        GemmTile tile = {};
        if (!portable::find_tile(isa::reread(p), groups, work_tile, tile)) break;
        const portable::SavedTile saved(tile, shared + kSavedTile);
        const ThreadCoords thread = thread_coords<S>();
        MainLoop<S> loop(isa::reread(p), tile, thread, shared);
        TileEpilogue<S>::prepare(isa::reread(p), tile, thread.index, shared);
        WaveAccumulators<S> acc;
        loop.run(acc);
        TileEpilogue<S>::finish(acc, isa::reread(p), portable::uniform(saved.get()), shared);
      }
    }
  }
};

template <ScaledVariant V>
struct Instances {
  template <Target F>
  using On = Gemm<scaled_shape(F, V)>;
};

}  // namespace scaled

template <ScaledVariant V>
using ScaledGemm = isa::ForTarget<scaled::Instances<V>::template On>;

}  // namespace wavefit
