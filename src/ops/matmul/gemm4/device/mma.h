// The portable tensor-core 4-bit GEMM, for 16-bit activations.
//
// It swaps A and B, so that weights take the 16-row side of mma.sync and as few as 8 tokens fill
// the other. Packed bytes are staged as they are stored, and one lookup turns each into a register
// of mma_a. That leaves a lane with eight consecutive weights where the MMA expects another order,
// which is harmless because the activations are read in the same order. Scales multiply each scale
// group's fp32 accumulators, so only the codebook is rounded to 16 bits.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/gemm4/device/epilogue.h"
#include "ops/matmul/gemm4/device/mma_loaders.h"

namespace wavefit {

// A workgroup's threads are 32 x row_warps x slices.
template <class T, MmaTile Tile, bool IsMerged>
class Gemm4Mma {
 public:
  using Params = std::conditional_t<IsMerged, Merged<Gemm4TileParams>, Gemm4TileParams>;
  static constexpr int kMaxThreads = Tile.max_warps * kWarpSize;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    const Gemm4Tile tile = find_tile(p, Tile.tokens, Tile.group_k(), Tile.ragged ? p.classes : 1);
    const WarpGrid warps = p.schedule.warps;
    const WarpCoords coords = {.lane = static_cast<unsigned>(isa::thread_x()),
                               .row_warp = isa::uniform(isa::thread_y()),
                               .slice = isa::uniform(isa::thread_z())};
    const int base = isa::shared_base();
    const MmaSharedMap map(Tile, warps, tile.tokens, base);
    const WeightSlice own = slice_of(p, tile, coords, base);
    // Among the threads that read its weight.
    const int thread =
        IsMerged ? (own.slice * warps.row_warps + coords.row_warp) * kWarpSize + coords.lane
                 : isa::thread_index();
    const Weights weights(own.weight, tile, coords);
    const MmaActivationLoader<T, Tile> activations(p, tile, coords);
    const PairTable table(base, coords.lane);
    const int k_stride = own.slices * Tile.block_k;
    int k = tile.k_begin + own.slice * Tile.block_k;

    if constexpr (!Tile.ragged) {
      weights.prefetch(k);
      prefetch_scales(own.weight, tile, thread,
                      IsMerged ? own.slices * warps.row_warps * kWarpSize : isa::thread_count());
    }
    table.fill<T>(p.codebook, coords.warp(warps), warps.count());
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    if (tile.rows <= 0) return;

    const auto start_copies = [&](int stage_offset, int position) {
      if (position < tile.k_end) {
        weights.copy(map.weights(coords.slice, coords.row_warp) + stage_offset, position);
        activations.copy(map.activations(coords.slice) + stage_offset, position);
      }
      isa::commit_copies();
    };
    GroupScales::Stored stored[Weights::kLaneRows];
    weights.load_scales(stored, k);
    WF_NO_UNROLL
    for (int stage = 0; stage < Tile.stages - 1; ++stage) {
      start_copies(stage * map.stage_bytes(), k + stage * k_stride);
    }
    const GroupScales decode(own.weight, own.scale_table, thread);
    isa::barrier();

    // Warps w and w + 4 share a scheduler, so one multiplies while the other starts its loads.
    const unsigned loading_group = Tile.is_wide() ? coords.warp(warps) / 4 % 2 * 2 : 0;
    Accumulators acc = {};
    int read_offset = 0;
    int write_offset = (Tile.stages - 1) * map.stage_bytes();
    WF_NO_UNROLL
    for (; k < tile.k_end; k += k_stride) {
      float scales[Weights::kLaneRows];
      decode(scales, stored);
      if (!Tile.is_wide()) weights.load_scales(stored, k + k_stride);
      isa::wait_for_copies<Tile.stages - 2>();
      slice_barrier(warps, coords.slice);
      multiply(acc, scales, table, coords.lane, tile.tokens,
               map.weights(coords.slice, coords.row_warp) + read_offset,
               map.activations(coords.slice) + read_offset, [&](unsigned group) {
                 if (group != loading_group) return;
                 start_copies(write_offset, k + (Tile.stages - 1) * k_stride);
                 if (Tile.is_wide()) weights.load_scales(stored, k + k_stride);
               });
      write_offset = read_offset;
      read_offset += map.stage_bytes();
      if (read_offset == Tile.stages * map.stage_bytes()) read_offset = 0;
    }

    const AccumulatorMap acc_map(tile.rows, tile.tokens, base);
    isa::barrier();
    WF_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      store_to_shared(acc[r], tile, coords, acc_map, coords.row_warp * Tile.rows + 16 * r);
    }
    isa::barrier();
    store_tile<T, min(Tile.tokens / 2, 16)>(p, tile, coords, acc_map);
  }

 private:
  using Weights = MmaWeightLoader<Tile>;
  static constexpr int kRowTiles = Tile.rows / 16;
  static constexpr int kTokenTiles = Tile.tokens / 8;
  static constexpr int kGroupChunks = Tile.group_k() / kChunkElements;
  using Accumulators = Vector<float, 4>[kRowTiles][kTokenTiles];

  // Slices share nothing in the main loop, so each keeps its own pace.
  WF_DEVICE static void slice_barrier(WarpGrid warps, int slice) {
    if (warps.row_warps == 1) {
      isa::warp_barrier();
    } else {
      isa::team_barrier(slice, warps.row_warps * kWarpSize);
    }
  }

  // Calls `before` ahead of each scale group.
  template <class Before>
  WF_DEVICE static void multiply(Accumulators& acc, const float (&scales)[Weights::kLaneRows],
                                 const PairTable& table, unsigned lane, int tokens, int weights,
                                 int activations, const Before& before) {
    Words<4> packed[kRowTiles];  // a word from two chunks of rows lane / 4 and lane / 4 + 8
    // Unrolled, the widest tile would run out of registers.
    WF_UNROLL_BY(Tile.tokens > 32 ? 1 : Weights::kGroups)
    for (unsigned group = 0; group < Weights::kGroups; ++group) {
      before(group);
      const unsigned first_chunk = group * kGroupChunks;
      Words<4> a[kRowTiles][2 * kGroupChunks];
      float scale[Weights::kLaneRows];
      WF_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        if (first_chunk % 2 == 0) {
          packed[r] =
              isa::load_matrices(weights + staged_weight(Tile.block_k, 16 * r, 0) +
                                 staged_weight(Tile.block_k, lane % 16, first_chunk + lane / 16));
        }
        WF_UNROLL
        for (int i = 0; i < 2 * kGroupChunks; ++i) {
          const int word = (first_chunk + i / 2) % 2 * 2;
          WF_UNROLL
          for (int j = 0; j < 4; ++j) {
            a[r][i][j] = table.decode(packed[r][word + j % 2], i % 2 * 2 + j / 2);
          }
        }
      }
      WF_UNROLL
      for (int i = 0; i < Weights::kLaneRows; ++i) {
        scale[i] = isa::shuffle(scales[i], lane / 4 * 4 + group);
      }
      WF_UNROLL
      for (int t = 0; t < kTokenTiles; ++t) {
        const int first_token = Tile.is_wide() ? 8 * t : 0;
        const unsigned token = Tile.is_wide() ? lane / 4 : min(8 * t + lane / 4, tokens - 1);
        Vector<float, 4> unscaled[kRowTiles] = {};
        WF_UNROLL
        for (int c = 0; c < kGroupChunks; ++c) {
          const unsigned chunk = first_chunk + c;
          const auto b = isa::load_shared<Words<4>>(
              activations + staged_activations(Tile.block_k, first_token, chunk / 2 * 8) +
              staged_activations(Tile.block_k, token, chunk % 2 * 4 + lane % 4));
          WF_UNROLL
          for (int r = 0; r < kRowTiles; ++r) {
            isa::mma_16x8x16<T>(unscaled[r], a[r][2 * c], b[0], b[1]);
            isa::mma_16x8x16<T>(unscaled[r], a[r][2 * c + 1], b[2], b[3]);
          }
        }
        WF_UNROLL
        for (int r = 0; r < kRowTiles; ++r) {
          add_scaled(acc[r][t], unscaled[r], scale[2 * r], scale[2 * r + 1]);
        }
      }
    }
  }
};

template <Gemm4Variant V>
using MmaKernel = Gemm4Mma<Storage<V.type>, mma_tile(V), V.merged>;

}  // namespace wavefit
