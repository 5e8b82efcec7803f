// The GEMM kernel that sm_80 and AMD's GPUs share: a scheduler, the main loop and the epilogue.
#pragma once

#include "ops/matmul/portable/device/epilogue.h"
#include "ops/matmul/portable/device/find_tile.h"
#include "ops/matmul/portable/device/main_loop.h"

namespace wavefit {
namespace portable {

template <class T, PortableShape S>
class Gemm {
 public:
  using Params = GemmParams;
  static constexpr int kMaxThreads = S.threads();
  static constexpr int kMinResident = S.variant.size == TileSize::kNarrow ? 2 : 1;

  WF_DEVICE static void run(const Params& params) {
    if constexpr (S.is_built()) {
      using Loop = MainLoop<T, S>;
      constexpr int kSavedTile = S.saved_tile();
      constexpr int kTables = S.tables();
      constexpr bool kTakesGroups = S.takes_groups();
      const Params& p = isa::reread(params);
      const int shared = isa::shared_base();
      isa::pdl_wait();
      isa::pdl_launch_dependents();
      const typename Loop::Tables tables(p, shared + kTables);
      GroupScheduler<> groups;
      WF_NO_UNROLL
      for (unsigned work_tile = first_work_tile(p, kMaxThreads);; work_tile += isa::grid_x()) {
        GemmTile tile = {};
        if (!find_tile<kTakesGroups>(isa::reread(p), groups, work_tile, tile)) break;
        WaveAccumulators<S> acc;
        constexpr bool kSaves = S.saves_tile();
        const SavedTile saved = kSaves ? SavedTile(tile, shared + kSavedTile) : SavedTile();
        Loop(isa::reread(p), tile, saved, tables, shared).run(acc);
        isa::barrier();
        store_tile<T, S>(acc, isa::reread(p), kSaves ? uniform(saved.get()) : tile, shared);
      }
    }
  }
};

template <TypedVariant V>
struct Instances {
  template <Target F>
  using On = Gemm<Storage<V.type>, portable_shape(F, V.form)>;
};

}  // namespace portable

template <TypedVariant V>
using PortableGemm = isa::ForTarget<portable::Instances<V>::template On>;

}  // namespace wavefit
