// Moves a tile's accumulators from the MMA layout to the output, through shared memory.
#pragma once

#include "ops/common/device/activation.h"
#include "ops/matmul/gemm4/device/finish.h"
#include "ops/matmul/gemm4/device/tile.h"

namespace wavefit {

// Stores a warp's accumulators for the 16 rows from `first_row`.
template <int TokenTiles>
WF_DEVICE void store_to_shared(const Vector<float, 4> (&acc)[TokenTiles], const Gemm4Tile& tile,
                               const WarpCoords& coords, const AccumulatorMap& map, int first_row) {
  if (first_row >= tile.rows) return;
  const int first_token = coords.lane % 4 * 2;
  WF_UNROLL
  for (int t = 0; t < TokenTiles; ++t) {
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int token = first_token + 8 * t + i % 2;
      const int row = first_row + i / 2 * 8 + coords.lane / 4;
      if (token < tile.tokens) isa::store_shared(map.at(coords.slice, token, row), acc[t][i]);
    }
  }
}

WF_DEVICE Bias bias_of(const Gemm4TileParams& p, int expert) {
  if (expert == 0) return p.bias;
  if (expert == Gemm4Tile::kNoExpert || p.bias.data == nullptr) return {};
  const int64_t offset = expert * p.experts.bias_stride * size_of(p.bias.type);
  return {static_cast<const char*>(p.bias.data) + offset, p.bias.stride, p.bias.type};
}

// Adds the slices in order and writes the result, or the split's partial. A warp takes a strip of
// 32 rows by `Batch` tokens at a time.
template <class T, int Batch, class Params>
WF_DEVICE void store_tile(const Params& p, const Gemm4Tile& tile, const WarpCoords& coords,
                          const AccumulatorMap& map) {
  const WarpGrid warps = p.schedule.warps;
  [[maybe_unused]] const bool split = p.schedule.splits > 1;
  const int strips = ceil_div(tile.rows, kWarpSize);
  int strip = coords.warp(warps);
  WF_NO_UNROLL
  for (int first = 0; first < tile.tokens; first += Batch, strip -= strips) {
    WF_NO_UNROLL
    for (; strip < strips; strip += warps.count()) {
      const int row = strip * kWarpSize + coords.lane;
      if (row >= tile.rows) continue;
      const int column =
          tile.row_class.row(tile.first_row + row) - max(tile.expert, 0) * p.experts.rows;
      const int count = tile.tokens - first;
      const int64_t token = tile.first_token + first;
      const auto add_slices = [&](float (&acc)[Batch], int first_slice, int step) {
        WF_NO_UNROLL
        for (int slice = first_slice; slice < warps.slices; slice += step) {
          WF_UNROLL
          for (int i = 0; i < Batch; ++i) {
            if (i < count) acc[i] += isa::load_shared<float>(map.at(slice, first + i, row));
          }
        }
      };
      float acc[Batch] = {};
      if constexpr (MergedParams<Params>) {
        const MergedWeight& own = p.weights[tile.weight];
        float bias = load_bias(own.bias, column);
        add_slices(acc, 0, p.gated ? 2 : 1);
        if (p.gated) {
          const float up_bias = load_bias(p.weights[1].bias, column);
          float up[Batch] = {};
          add_slices(up, 1, 2);
          WF_UNROLL
          for (int i = 0; i < Batch; ++i) acc[i] = swiglu(acc[i] + bias, up[i] + up_bias);
          bias = 0.0F;
        }
        finish_column<T>(p, acc, bias, token, own.first_column + column, count);
      } else {
        const float bias = split ? 0.0F : load_bias(bias_of(p, tile.expert), column);
        add_slices(acc, 0, 1);
        if (!split) {
          finish_column<T>(p, acc, bias, token, column, count);
          continue;
        }
        float* target = p.partials + (tile.split * p.m + token) * p.n + column;
        WF_UNROLL
        for (int i = 0; i < Batch; ++i, target += p.n) isa::store_if(i < count, target, acc[i]);
      }
    }
  }
}

// Adds the slices in order and writes UnalignedPartials. Two neighbouring lanes fill a sector.
WF_DEVICE void store_partials(const Gemm4TileParams& p, const Gemm4Tile& tile,
                              const WarpCoords& coords, const AccumulatorMap& map) {
  constexpr int kStripRows = kWarpSize / 2;
  const WarpGrid warps = p.schedule.warps;
  const UnalignedPartials layout = {static_cast<int>(p.m), p.n};
  const int strips = ceil_div(tile.rows, kStripRows);
  int strip = coords.warp(warps);
  WF_NO_UNROLL
  for (int first = 0; first < tile.tokens; first += UnalignedPartials::kTokens, strip -= strips) {
    const int token = first + coords.lane % 2 * 4;
    WF_NO_UNROLL
    for (; strip < strips; strip += warps.count()) {
      const int row = strip * kStripRows + coords.lane / 2;
      if (row >= tile.rows) continue;
      Vector<float, 4> acc = {};
      WF_NO_UNROLL
      for (int slice = 0; slice < warps.slices; ++slice) {
        WF_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (token + i < tile.tokens)
            acc[i] += isa::load_shared<float>(map.at(slice, token + i, row));
        }
      }
      isa::store(p.partials + layout.index(tile.split, static_cast<int>(tile.first_token) + token,
                                           tile.row_class.row(tile.first_row + row)),
                 acc);
    }
  }
}

}  // namespace wavefit
