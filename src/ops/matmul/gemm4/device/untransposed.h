// a x W for a 4-bit weight stored [k, n], which is the gradient of a linear layer's input.
//
// It reads a nibble at a time, so it takes any shape and alignment but is far from memory speed.
#pragma once

#include "ops/common/device/elements.h"
#include "ops/common/device/nibbles.h"
#include "ops/common/device/scales.h"
#include "ops/common/tiles.h"
#include "ops/matmul/gemm4/params.h"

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
    const NibbleTable table(p.codebook, base);
    isa::wait_for_earlier_kernels();
    const ScaleDecoder decode(p.weight, base + NibbleTables::kNestedCode, isa::thread_x());
    const int lane = isa::thread_x() % kWarpSize;
    const int warp = isa::thread_x() / kWarpSize;
    const int column = isa::workgroup_x() * Tile::kColumns + lane;
    const auto shared_sum = [&](int from_warp, int token) {
      return base + NibbleTables::kBytes +
             4 * (token * Tile::kThreads + from_warp * kWarpSize + lane);
    };

    for (int64_t first = int64_t{isa::workgroup_y()} * Tile::kTokens; first < p.m;
         first += isa::grid_y() * Tile::kTokens) {
      isa::barrier();
      float sums[Tile::kTokens] = {};
      for (int k = warp; k < p.k && column < p.n; k += Tile::kWarps) {
        const float weight = load_weight(p.weight, int64_t{k} * p.n + column, table, decode);
        WF_UNROLL
        for (int t = 0; t < Tile::kTokens; ++t) {
          sums[t] =
              isa::fma(weight, load_element(p.a.at<T>(lesser(first + t, p.m - 1), k)), sums[t]);
        }
      }
      WF_UNROLL
      for (int t = 0; t < Tile::kTokens; ++t) isa::store_shared(shared_sum(warp, t), sums[t]);
      isa::barrier();
      if (column >= p.n || first + warp >= p.m) continue;
      float total = 0.0F;
      WF_UNROLL
      for (int from = 0; from < Tile::kWarps; ++from)
        total += isa::load_shared<float>(shared_sum(from, warp));
      isa::store(p.out.at<T>(first + warp, column), round_to<T>(total + load_bias(p.bias, column)));
    }
  }

  WF_DEVICE static float load_weight(const Weight4bit& weight, int64_t index,
                                     const NibbleTable& table, const ScaleDecoder& decode) {
    StoredScale stored[1];
    float scale[1];
    load_scales(stored, weight, [&](int) { return static_cast<uint32_t>(index >> kChunkShift); });
    decode(scale, stored);
    const auto byte = isa::load<uint8_t>(weight.packed + index / 2);
    return table.decode(byte, static_cast<int>(index % 2)) * scale[0];
  }
};

}  // namespace wavefit
