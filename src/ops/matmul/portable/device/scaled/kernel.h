// The kernel for 8-bit or preshuffled weights that sm_80 and AMD's GPUs share.
#pragma once

#include "ops/matmul/portable/device/find_tile.h"
#include "ops/matmul/portable/device/scaled/finisher.h"
#include "ops/matmul/portable/device/scaled/main_loop.h"

namespace wavefit {
namespace scaled {

template <ScaledShape S>
struct Gemm {
  using Params = GemmParams;
  static constexpr int kMaxThreads = S.threads();
  static constexpr int kMinResident = S.least_resident();

  WF_DEVICE static void run(const Params& params) {
    if constexpr (S.is_built()) {
      constexpr int kParkedTile = S.parked_tile();
      const Params& p = isa::reread(params);
      const int shared = isa::shared_base();
      isa::wait_for_earlier_kernels();
      isa::let_next_kernel_start();
      GroupScheduler<> groups;
      WF_NO_UNROLL
      for (unsigned piece = portable::first_piece(p, kMaxThreads);; piece += isa::grid_x()) {
        GemmTile tile = {};
        if (!portable::find_tile(isa::reread(p), groups, piece, tile)) break;
        const portable::ParkedTile parked(tile, shared + kParkedTile);
        const Seat seat = take_seat<S>();
        MainLoop<S> loop(isa::reread(p), tile, seat, shared);
        Finisher<S>::prepare(isa::reread(p), tile, seat.thread, shared);
        WaveSums<S> sums;
        loop.run(sums);
        Finisher<S>::finish(sums, isa::reread(p), portable::uniform(parked.get()), shared);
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
