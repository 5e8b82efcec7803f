// The portable tensor-core 4-bit GEMM, for 16-bit activations.
//
// It computes the transposed product, so that weights take the 16-row side of mma.sync and as few
// as 8 tokens fill the other. Packed bytes are staged as they are stored, and each becomes a
// register of the A operand through one lookup. That leaves a lane with eight consecutive weights
// where the instruction expects another order, which is harmless because the activations are read
// in the same order. Scales multiply the fp32 sums of each span, so only the codebook is rounded
// to 16 bits.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/gemm4/device/epilogue.h"
#include "ops/matmul/gemm4/device/mma_streams.h"

namespace wavefit {

// A workgroup's threads are 32 x row_warps x slices.
template <class T, MmaTile Tile>
class Gemm4Mma {
 public:
  using Params = Gemm4TileParams;
  static constexpr int kMaxThreads = Tile.max_warps * kWarpSize;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    const Gemm4Tile tile = find_tile(p, Tile.tokens, Tile.span(), Tile.ragged ? p.phases : 1);
    const WarpGrid warps = p.schedule.warps;
    const WarpPlace place = {.lane = static_cast<unsigned>(isa::thread_x()),
                             .row_warp = isa::uniform(isa::thread_y()),
                             .slice = isa::uniform(isa::thread_z())};
    const int base = isa::shared_base();
    const MmaSharedMap map(Tile, warps, tile.tokens, base);
    const Weights weights(p.weight, tile, place);
    const MmaActivationStream<T, Tile> activations(p, tile, place);
    const PairTable table(base, place.lane);
    const int step_depth = warps.slices * Tile.depth;
    int k = tile.k_begin + place.slice * Tile.depth;

    if constexpr (!Tile.ragged) {
      weights.prefetch(k);
      prefetch_scales(p.weight, tile, isa::thread_index(), isa::thread_count());
    }
    table.fill<T>(p.codebook, place.warp(warps), warps.count());
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();
    if (tile.rows <= 0) return;

    const auto start_copies = [&](int stage_offset, int position) {
      if (position < tile.k_end) {
        weights.copy(map.weights(place.slice, place.row_warp) + stage_offset, position);
        activations.copy(map.activations(place.slice) + stage_offset, position);
      }
      isa::commit_copies();
    };
    GroupScales::Stored stored[Weights::kOctets];
    weights.load_scales(stored, k);
    WF_NO_UNROLL
    for (int stage = 0; stage < Tile.stages - 1; ++stage) {
      start_copies(stage * map.stage_bytes(), k + stage * step_depth);
    }
    const GroupScales decode(p.weight, base + PairTables::kScaleTable, isa::thread_index());
    isa::barrier();

    Sums sums = {};
    int read_offset = 0;
    int write_offset = (Tile.stages - 1) * map.stage_bytes();
    WF_NO_UNROLL
    for (; k < tile.k_end; k += step_depth) {
      float scales[Weights::kOctets];
      decode(scales, stored);
      weights.load_scales(stored, k + step_depth);
      isa::wait_for_copies<Tile.stages - 2>();
      slice_barrier(warps, place.slice);
      start_copies(write_offset, k + (Tile.stages - 1) * step_depth);
      multiply(sums, scales, table, place.lane, tile.tokens,
               map.weights(place.slice, place.row_warp) + read_offset,
               map.activations(place.slice) + read_offset);
      write_offset = read_offset;
      read_offset += map.stage_bytes();
      if (read_offset == Tile.stages * map.stage_bytes()) read_offset = 0;
    }

    const SumMap sum_map(tile.rows, tile.tokens, base);
    isa::barrier();
    WF_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      share_sums(sums[r], tile, place, sum_map, place.row_warp * Tile.rows + 16 * r);
    }
    isa::barrier();
    store_sums<T, Tile.tokens / 2>(p, tile, place, sum_map);
  }

 private:
  using Weights = MmaWeightStream<Tile>;
  static constexpr int kRowTiles = Tile.rows / 16;
  static constexpr int kTokenTiles = Tile.tokens / 8;
  static constexpr int kSpanChunks = Tile.span() / kChunkElements;
  using Sums = Vector<float, 4>[kRowTiles][kTokenTiles];

  // Slices share nothing in the main loop, so each keeps its own pace.
  WF_DEVICE static void slice_barrier(WarpGrid warps, int slice) {
    if (warps.row_warps == 1) {
      isa::warp_barrier();
    } else {
      isa::team_barrier(slice, warps.row_warps * kWarpSize);
    }
  }

  WF_DEVICE static void multiply(Sums& sums, const float (&scales)[Weights::kOctets],
                                 const PairTable& table, unsigned lane, int tokens, int weights,
                                 int activations) {
    Words<4> packed[kRowTiles];  // a word from two chunks of rows lane / 4 and lane / 4 + 8
                                 // Unrolled, the widest tile would run out of registers.
    WF_UNROLL_BY(Tile.tokens >= 32 && !Tile.ragged ? 1 : Weights::kSpans)
    for (unsigned span = 0; span < Weights::kSpans; ++span) {
      const unsigned first_chunk = span * kSpanChunks;
      Words<4> a[kRowTiles][2 * kSpanChunks];
      float scale[Weights::kOctets];
      WF_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        if (first_chunk % 2 == 0) {
          packed[r] =
              isa::load_matrices(weights + staged_weight(Tile.depth, 16 * r, 0) +
                                 staged_weight(Tile.depth, lane % 16, first_chunk + lane / 16));
        }
        WF_UNROLL
        for (int i = 0; i < 2 * kSpanChunks; ++i) {
          const int word = (first_chunk + i / 2) % 2 * 2;
          WF_UNROLL
          for (int j = 0; j < 4; ++j) {
            a[r][i][j] = table.decode(packed[r][word + j % 2], i % 2 * 2 + j / 2);
          }
        }
      }
      WF_UNROLL
      for (int octet = 0; octet < Weights::kOctets; ++octet) {
        scale[octet] = isa::shuffle(scales[octet], lane / 4 * 4 + span);
      }
      WF_UNROLL
      for (int t = 0; t < kTokenTiles; ++t) {
        const unsigned token = min(8 * t + lane / 4, tokens - 1);
        Vector<float, 4> unscaled[kRowTiles] = {};
        WF_UNROLL
        for (int c = 0; c < kSpanChunks; ++c) {
          const unsigned chunk = first_chunk + c;
          const auto b = isa::load_shared<Words<4>>(
              activations + staged_activations(Tile.depth, 0, chunk / 2 * 8) +
              staged_activations(Tile.depth, token, chunk % 2 * 4 + lane % 4));
          WF_UNROLL
          for (int r = 0; r < kRowTiles; ++r) {
            isa::mma_16x8x16<T>(unscaled[r], a[r][2 * c], b[0], b[1]);
            isa::mma_16x8x16<T>(unscaled[r], a[r][2 * c + 1], b[2], b[3]);
          }
        }
        WF_UNROLL
        for (int r = 0; r < kRowTiles; ++r) {
          add_scaled(sums[r][t], unscaled[r], scale[2 * r], scale[2 * r + 1]);
        }
      }
    }
  }
};

template <Gemm4Variant V>
using MmaKernel = Gemm4Mma<Storage<V.type>, mma_tile(V.method, V.tokens)>;

}  // namespace wavefit
