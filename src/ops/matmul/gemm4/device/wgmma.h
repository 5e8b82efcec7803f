// The Hopper 4-bit GEMM, for 16-bit activations.
//
// It swaps A and B: weights are wgmma's 64-row operand, which may come from registers, and tokens
// are the other. Four consumer warpgroups decode and multiply. Each has a producer warp that fills
// a pipeline with packed bytes, activations and decoded scales. Scales multiply each scale group's
// fp32 accumulators, so only the codebook is rounded to 16 bits.
//
// If `Unaligned`, K is any size and a tile's rows are of one class: see row_alignment.h. The
// unaligned kernels for few tokens also take experts.
#pragma once

#include "isa/hopper.h"
#include "ops/common/device/dequant.h"
#include "ops/common/device/pipeline_state.h"
#include "ops/matmul/gemm4/device/epilogue.h"
#include "ops/matmul/gemm4/device/expert_tile.h"
#include "ops/matmul/gemm4/device/tma_coords.h"
#include "ops/matmul/gemm4/wgmma_config.h"

namespace wavefit {

template <class T, int Tokens, bool Unaligned, bool IsMerged>
class Gemm4Wgmma {
 public:
  using Params =
      std::conditional_t<Unaligned, Gemm4UnalignedParams,
                         std::conditional_t<IsMerged, Gemm4MergedWgmmaParams, Gemm4WgmmaParams>>;
  static constexpr int kMaxThreads = kWgmmaThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    const int barriers = isa::shared_base();
    Gemm4Tile tile = find_tile(p, Tokens, kWgmmaGroupK, Unaligned ? p.classes : 1);
    if (Unaligned && Tokens <= kMaxExpertTokens && p.experts.ends != nullptr) {
      isa::pdl_wait();
      move_to_expert<Tokens>(tile, p, barriers + WgmmaSharedMap::kScratch);
    }
    if (Unaligned && tile.rows <= 0) return;
    const int base = barriers + WgmmaSharedMap::kBarrierBytes;  // tables, and later accumulators
    const WgmmaSharedMap map(Tokens, p.schedule.tile_rows, p.schedule.stages, barriers);
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    if (warp >= kWgmmaConsumerWarps) {
      produce(p, tile, map, coords_of(p, 4 * (warp - kWgmmaConsumerWarps)), base);
    } else {
      consume(p, tile, map, coords_of(p, warp), base);
    }
  }

 private:
  static constexpr int kTokenTiles = Tokens / 8;
  static constexpr int kConsumerTeam = 0;
  using Accumulators = Vector<float, 4>[kTokenTiles];

  WF_DEVICE static WarpCoords coords_of(const Params& p, int consumer_warp) {
    return {.lane = static_cast<unsigned>(isa::thread_x()) % kWarpSize,
            .row_warp = consumer_warp & (p.schedule.warps.row_warps - 1),
            .slice = consumer_warp * p.schedule.warps.slices / kWgmmaConsumerWarps};
  }

  // Whether the warpgroup that this warp belongs to, or serves, has any rows.
  WF_DEVICE static bool has_rows(const Gemm4Tile& tile, const WarpCoords& coords) {
    return coords.row_warp / 4 * kWgmmaRows < tile.rows;
  }

  WF_DEVICE static void start_copies(const Params& p, const Gemm4TmaCoords& tma,
                                     const WgmmaSharedMap& map, int slice, int stage, int k) {
    const int barrier = map.full_barrier(slice, stage);
    const int address = map.stage(slice, stage);
    const int box_tokens = static_cast<int>(min(p.m, Tokens));
    isa::arrive_expecting(barrier,
                          (p.schedule.tile_rows + kWgmmaGroups * box_tokens) * kBoxRowBytes);
    isa::tma_load(address, tma.weight_map, tma.weights(k), barrier);
    WF_UNROLL
    for (int group = 0; group < kWgmmaGroups; ++group) {
      isa::tma_load(address + map.activations(group), p.activation_map,
                    tma.activations(k + group * kWgmmaGroupK), barrier);
    }
  }

  // `coords` are those of the first consumer warp that this one serves.
  WF_DEVICE static void produce(const Params& p, const Gemm4Tile& tile, const WgmmaSharedMap& map,
                                const WarpCoords& coords, int base) {
    const int stages = p.schedule.stages;
    const WeightSlice own = slice_of(p, tile, coords, base);
    const int k_stride = own.slices * kWgmmaBlockK;
    const int first_k = tile.k_begin + own.slice * kWgmmaBlockK;
    // Among the producers of its weight.
    const int row_warps = p.schedule.warps.row_warps;
    const int thread = IsMerged
                           ? (own.slice * row_warps + coords.row_warp) / 4 * kWarpSize + coords.lane
                           : isa::thread_x() - kWgmmaConsumerWarps * kWarpSize;
    const int threads = (IsMerged ? own.slices * row_warps / 4 : 4) * kWarpSize;
    const bool copies = coords.row_warp == 0 && coords.lane == 0;
    const Gemm4TmaCoords tma(p, tile, own.index);
    if (copies) {
      // Memory idles for several K blocks while an earlier kernel shifts the activations.
      WF_NO_UNROLL
      for (int k_block = 0; k_block < (Unaligned ? stages : 1); ++k_block) {
        const int k = first_k + k_block * k_stride;
        if (k < tile.k_end) isa::tma_prefetch(tma.weight_map, tma.weights(k));
      }
      isa::prefetch_map(tma.weight_map);
      isa::prefetch_map(p.activation_map);
    }
    if (coords.row_warp == 0 && coords.lane < stages) {
      // Every lane arrives for itself. That costs nothing, and racecheck can follow it.
      const int warpgroups = ceil_div(tile.rows, kWgmmaRows);
      isa::init_barrier(map.full_barrier(coords.slice, coords.lane), 1 + warpgroups * kWarpSize);
      isa::init_barrier(map.empty_barrier(coords.slice, coords.lane), 4 * warpgroups * kWarpSize);
      isa::publish_to_async_units();
    }
    isa::warp_barrier();
    prefetch_scales<Unaligned>(own.weight, tile, thread, threads);
    isa::pdl_wait();
    isa::pdl_launch_dependents();

    GroupScales::Stored stored[8];
    const auto load = [&](int k) {
      const uint32_t column = tile.chunk_in_row(k + coords.lane / 8 * kWgmmaGroupK);
      GroupScales::load(stored, own.weight, [&](int i) {
        return tile.first_chunk(16 * coords.row_warp + 8 * i + coords.lane % 8) + column;
      });
    };
    if (copies && first_k < tile.k_end) start_copies(p, tma, map, coords.slice, 0, first_k);
    load(first_k);
    const GroupScales decode(own.weight, own.scale_table, thread);
    isa::barrier();
    if (!has_rows(tile, coords)) return;
    // The later stages start only now, or the first scales would queue behind them.
    if (copies) {
      WF_NO_UNROLL
      for (int stage = 1; stage < stages && first_k + stage * k_stride < tile.k_end; ++stage) {
        start_copies(p, tma, map, coords.slice, stage, first_k + stage * k_stride);
      }
    }

    PipelineState state;
    WF_NO_UNROLL
    for (int k = first_k; k < tile.k_end; k += k_stride, state.advance(stages)) {
      if (k >= first_k + stages * k_stride) {
        isa::wait_for_phase(map.empty_barrier(coords.slice, state.stage), state.parity ^ 1);
        if (copies) start_copies(p, tma, map, coords.slice, state.stage, k);
      }
      float scales[8];
      decode(scales, stored);
      load(k + k_stride);
      const int target = map.stage(coords.slice, state.stage) + map.scales() + 8 * coords.lane;
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (16 * (coords.row_warp + i) >= tile.rows) break;
        isa::store_shared(target + (coords.row_warp + i) * WgmmaSharedMap::kWarpScaleBytes,
                          Vector<float, 2>{{scales[2 * i], scales[2 * i + 1]}});
      }
      isa::arrive(map.full_barrier(coords.slice, state.stage));
    }
  }

  WF_DEVICE static void consume(const Params& p, const Gemm4Tile& tile, const WgmmaSharedMap& map,
                                const WarpCoords& coords, int base) {
    const PairTable table(base, coords.lane);
    table.fill<T>(p.codebook, coords.warp(p.schedule.warps), kWgmmaConsumerWarps);
    isa::pdl_wait();
    isa::barrier();

    Accumulators acc = {};
    Accumulators unscaled = {};
    if (has_rows(tile, coords)) {
      const WeightSlice own = slice_of(p, tile, coords, base);
      const int k_stride = own.slices * kWgmmaBlockK;
      PipelineState state;
      WF_NO_UNROLL
      for (int k = tile.k_begin + own.slice * kWgmmaBlockK; k < tile.k_end;
           k += k_stride, state.advance(p.schedule.stages)) {
        isa::wait_for_phase(map.full_barrier(coords.slice, state.stage), state.parity);
        multiply(acc, unscaled, table, map, coords, map.stage(coords.slice, state.stage),
                 16 * coords.row_warp < tile.rows, tile.k_end - k);
        isa::arrive(map.empty_barrier(coords.slice, state.stage));
      }
    }

    const AccumulatorMap acc_map(tile.rows, tile.tokens, base);
    isa::team_barrier(kConsumerTeam, kWgmmaConsumerWarps * kWarpSize);
    store_to_shared(acc, tile, coords, acc_map, 16 * coords.row_warp);
    isa::team_barrier(kConsumerTeam, kWgmmaConsumerWarps * kWarpSize);
    if (Unaligned && p.partials != nullptr) {
      store_partials(p, tile, coords, acc_map);
    } else {
      store_tile<T, min(Tokens / 2, 16)>(p, tile, coords, acc_map);
    }
  }

  // The four lanes of a row all read its whole chunk, and each takes one byte of every word.
  // That is the order in which wgmma pairs them with the activations.
  WF_DEVICE static void decode_group(Words<4> (&a)[4], const PairTable& table, unsigned lane,
                                     int weights, int group) {
    WF_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      WF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int swizzled = weights ^ (2 * group + chunk) * kChunkBytes;
        const auto packed = isa::load_shared<Words<4>>(swizzled + half * 8 * kBoxRowBytes);
        WF_UNROLL
        for (int word = 0; word < 4; ++word) {
          a[2 * chunk + word / 2][word % 2 * 2 + half] = table.decode(packed[word], lane % 4);
        }
      }
    }
  }

  // A warp with no rows still takes part in its warpgroup's wgmma, but reads nothing.
  WF_DEVICE static void multiply(Accumulators& acc, Accumulators& unscaled, const PairTable& table,
                                 const WgmmaSharedMap& map, const WarpCoords& coords, int stage,
                                 bool reads, int k_remaining) {
    const unsigned row = coords.lane / 4;
    const int weights = stage + (16 * coords.row_warp + row) * kBoxRowBytes + row * kChunkBytes;
    const int scales =
        stage + map.scales() + coords.row_warp * WgmmaSharedMap::kWarpScaleBytes + 8 * row;
    const uint64_t activations = isa::box_descriptor(stage + map.activations(0));
    Words<4> a[4];
    Vector<float, 2> scale;
    // Unrolled, the wide tiles would run out of registers.
    WF_UNROLL_BY(Tokens >= 32 ? 1 : kWgmmaGroups)
    for (int group = 0; group < kWgmmaGroups; ++group) {
      if (Unaligned && group * kWgmmaGroupK >= k_remaining) break;
      if (reads) {
        decode_group(a, table, coords.lane, weights, group);
        scale = isa::load_shared<Vector<float, 2>>(scales + 64 * group);
      }
      isa::wgmma_fence();
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int offset = group * Tokens * kBoxRowBytes + 32 * i;
        isa::wgmma<T>(unscaled, a[i], activations + offset / 16, i > 0);
      }
      isa::wgmma_commit();
      isa::wgmma_wait(unscaled);
      WF_UNROLL
      for (int t = 0; t < kTokenTiles; ++t) add_scaled(acc[t], unscaled[t], scale[0], scale[1]);
    }
  }
};

template <Gemm4Variant V>
using WgmmaKernel =
    Gemm4Wgmma<Storage<V.type>, V.tokens, V.method == Gemm4Method::kUnaligned, V.merged>;

}  // namespace wavefit
