// a x W for a 4-bit weight stored [k, n], which is the gradient of a linear layer's input.
//
// It reads a nibble at a time, so it takes any shape and alignment but is far from memory speed.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/elements.h"
#include "ops/common/tiles.h"
#include "ops/matmul/gemm4/device/finish.h"

namespace wavefit {

// The grid runs over columns along x, and strides over the tokens along y.
template <class T>
struct Gemm4Untransposed {
  using Params = Gemm4Params;
  using Tile = UntransposedTile;
  static constexpr int kMaxThreads = Tile::kThreads;
  static constexpr int kMinResident = 1;
  static_assert(Tile::kTokens == Tile::kWarps, "each warp stores one token");

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const CodeTable table(p.codebook, base);
    isa::pdl_wait();
    const Dequant dequant(table, p.weight, base);
    const int lane = isa::thread_x() % kWarpSize;
    const int warp = isa::thread_x() / kWarpSize;
    const int column = isa::workgroup_x() * Tile::kColumns + lane;
    const auto shared_acc = [&](int from_warp, int token) {
      return base + CodeTables::kBytes +
             4 * (token * Tile::kThreads + from_warp * kWarpSize + lane);
    };

    for (int64_t first = int64_t{isa::workgroup_y()} * Tile::kTokens; first < p.m;
         first += isa::grid_y() * Tile::kTokens) {
      isa::barrier();
      float acc[Tile::kTokens] = {};
      for (int k = warp; k < p.k && column < p.n; k += Tile::kWarps) {
        const int64_t index = int64_t{k} * p.n + column;
        const float scale = dequant.scale_of(p.weight, index);
        const auto byte = isa::load<uint8_t>(p.weight.packed + index / 2);
        const float weight = dequant.value(byte, static_cast<int>(index % 2), scale);
        WF_UNROLL
        for (int t = 0; t < Tile::kTokens; ++t) {
          acc[t] = isa::fma(weight, load_element(p.a.at<T>(min(first + t, p.m - 1), k)), acc[t]);
        }
      }
      WF_UNROLL
      for (int t = 0; t < Tile::kTokens; ++t) isa::store_shared(shared_acc(warp, t), acc[t]);
      isa::barrier();
      if (column >= p.n || first + warp >= p.m) continue;
      float sum = 0.0F;
      WF_UNROLL
      for (int from = 0; from < Tile::kWarps; ++from)
        sum += isa::load_shared<float>(shared_acc(from, warp));
      finish_column<T>(p, {sum}, load_bias(p.bias, column), first + warp, column);
    }
  }
};

}  // namespace wavefit
