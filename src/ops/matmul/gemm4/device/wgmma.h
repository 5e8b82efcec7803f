// The Hopper 4-bit GEMM, for 16-bit activations.
//
// It computes the transposed product: weights are wgmma's 64-row operand, which may come from
// registers, and tokens are the other. Four consumer warpgroups decode and multiply. Each has a
// producer warp that keeps a ring of stages full of packed bytes, activations and decoded scales.
// Scales multiply the fp32 sums of each span, so only the codebook is rounded to 16 bits.
//
// If `Phased`, K is any size and a tile's rows are of one phase: see ops/matmul/gemm4/row_phases.h.
// The narrow ones of those kernels also take experts.
#pragma once

#include "isa/hopper.h"
#include "ops/common/device/dequant.h"
#include "ops/common/device/pipeline_state.h"
#include "ops/matmul/gemm4/device/epilogue.h"
#include "ops/matmul/gemm4/device/expert_tile.h"
#include "ops/matmul/gemm4/device/wgmma_boxes.h"
#include "ops/matmul/gemm4/wgmma_config.h"

namespace wavefit {

template <class T, int Tokens, bool Phased = false>
class Gemm4Wgmma {
 public:
  using Params = std::conditional_t<Phased, Gemm4PhasedParams, Gemm4WgmmaParams>;
  static constexpr int kMaxThreads = kWgmmaThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    const int barriers = isa::shared_base();
    Gemm4Tile tile = find_tile(p, Tokens, kWgmmaSpan, Phased ? p.phases : 1);
    if (Phased && Tokens <= kMostExpertTokens && p.experts.ends != nullptr) {
      isa::wait_for_earlier_kernels();
      move_to_expert<Tokens>(tile, p, barriers + WgmmaSharedMap::kScratch);
    }
    if (Phased && tile.rows <= 0) return;
    const int base = barriers + WgmmaSharedMap::kBarrierBytes;  // of the tables, and later the sums
    const WgmmaSharedMap map(Tokens, p.schedule.group_rows, p.schedule.stages, barriers);
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    if (warp >= kWgmmaConsumerWarps) {
      produce(p, tile, map, place_of(p, 4 * (warp - kWgmmaConsumerWarps)), base);
    } else {
      consume(p, tile, map, place_of(p, warp), base);
    }
  }

 private:
  static constexpr int kTokenTiles = Tokens / 8;
  static constexpr int kConsumerTeam = 0;
  using Sums = Vector<float, 4>[kTokenTiles];

  WF_DEVICE static WarpPlace place_of(const Params& p, int consumer_warp) {
    return {.lane = static_cast<unsigned>(isa::thread_x()) % kWarpSize,
            .row_warp = consumer_warp & (p.schedule.warps.row_warps - 1),
            .slice = consumer_warp * p.schedule.warps.slices / kWgmmaConsumerWarps};
  }

  // Whether the warpgroup that this warp belongs to, or serves, has any rows.
  WF_DEVICE static bool has_rows(const Gemm4Tile& tile, const WarpPlace& place) {
    return place.row_warp / 4 * kWgmmaRows < tile.rows;
  }

  WF_DEVICE static void start_copies(const Params& p, const Gemm4Boxes& boxes,
                                     const WgmmaSharedMap& map, int slice, int stage, int k) {
    const int barrier = map.full_barrier(slice, stage);
    const int address = map.stage(slice, stage);
    const int box_tokens = static_cast<int>(min(p.m, Tokens));
    isa::arrive_expecting(barrier,
                          (p.schedule.group_rows + kWgmmaSpans * box_tokens) * kBoxRowBytes);
    isa::tma_load(address, boxes.weight_map, boxes.weights(k), barrier);
    WF_UNROLL
    for (int span = 0; span < kWgmmaSpans; ++span) {
      isa::tma_load(address + map.activations(span), p.activation_map,
                    boxes.activations(k + span * kWgmmaSpan), barrier);
    }
  }

  // `place` is that of the first warp that this one serves.
  WF_DEVICE static void produce(const Params& p, const Gemm4Tile& tile, const WgmmaSharedMap& map,
                                const WarpPlace& place, int base) {
    const int stages = p.schedule.stages;
    const int step_depth = p.schedule.warps.slices * kWgmmaDepth;
    const int first_k = tile.k_begin + place.slice * kWgmmaDepth;
    const int thread = isa::thread_x() - kWgmmaConsumerWarps * kWarpSize;
    const bool copies = place.row_warp == 0 && place.lane == 0;
    const Gemm4Boxes boxes(p, tile);
    if (copies) {
      // A kernel that shifts the activations leaves memory idle for as long as several steps take.
      WF_NO_UNROLL
      for (int step = 0; step < (Phased ? stages : 1); ++step) {
        const int k = first_k + step * step_depth;
        if (k < tile.k_end) isa::tma_prefetch(boxes.weight_map, boxes.weights(k));
      }
      isa::prefetch_map(boxes.weight_map);
      isa::prefetch_map(p.activation_map);
    }
    if (place.row_warp == 0 && place.lane < stages) {
      // Every lane arrives for itself. That costs nothing, and racecheck can follow it.
      const int warpgroups = ceil_div(tile.rows, kWgmmaRows);
      isa::init_barrier(map.full_barrier(place.slice, place.lane), 1 + warpgroups * kWarpSize);
      isa::init_barrier(map.empty_barrier(place.slice, place.lane), 4 * warpgroups * kWarpSize);
      isa::publish_to_async_units();
    }
    isa::warp_barrier();
    prefetch_scales<Phased>(p.weight, tile, thread, 4 * kWarpSize);
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();

    GroupScales::Stored stored[8];
    const auto load = [&](int k) {
      const uint32_t column = tile.chunk_in_row(k + place.lane / 8 * kWgmmaSpan);
      GroupScales::load(stored, p.weight, [&](int octet) {
        return tile.first_chunk(16 * place.row_warp + 8 * octet + place.lane % 8) + column;
      });
    };
    if (copies && first_k < tile.k_end) start_copies(p, boxes, map, place.slice, 0, first_k);
    load(first_k);
    const GroupScales decode(p.weight, base + PairTables::kScaleTable, thread);
    isa::barrier();
    if (!has_rows(tile, place)) return;
    // The later stages start only now, or the first scales would queue behind them.
    if (copies) {
      WF_NO_UNROLL
      for (int stage = 1; stage < stages && first_k + stage * step_depth < tile.k_end; ++stage) {
        start_copies(p, boxes, map, place.slice, stage, first_k + stage * step_depth);
      }
    }

    PipelineState state;
    WF_NO_UNROLL
    for (int k = first_k; k < tile.k_end; k += step_depth, state.advance(stages)) {
      if (k >= first_k + stages * step_depth) {
        isa::wait_for_phase(map.empty_barrier(place.slice, state.stage), state.parity ^ 1);
        if (copies) start_copies(p, boxes, map, place.slice, state.stage, k);
      }
      float scales[8];
      decode(scales, stored);
      load(k + step_depth);
      const int target = map.stage(place.slice, state.stage) + map.scales() + 8 * place.lane;
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (16 * (place.row_warp + i) >= tile.rows) break;
        isa::store_shared(target + (place.row_warp + i) * WgmmaSharedMap::kWarpScaleBytes,
                          Vector<float, 2>{{scales[2 * i], scales[2 * i + 1]}});
      }
      isa::arrive(map.full_barrier(place.slice, state.stage));
    }
  }

  WF_DEVICE static void consume(const Params& p, const Gemm4Tile& tile, const WgmmaSharedMap& map,
                                const WarpPlace& place, int base) {
    const PairTable table(base, place.lane);
    table.fill<T>(p.codebook, place.warp(p.schedule.warps), kWgmmaConsumerWarps);
    isa::wait_for_earlier_kernels();
    isa::barrier();

    Sums sums = {};
    Sums unscaled = {};
    if (has_rows(tile, place)) {
      const int step_depth = p.schedule.warps.slices * kWgmmaDepth;
      PipelineState state;
      WF_NO_UNROLL
      for (int k = tile.k_begin + place.slice * kWgmmaDepth; k < tile.k_end;
           k += step_depth, state.advance(p.schedule.stages)) {
        isa::wait_for_phase(map.full_barrier(place.slice, state.stage), state.parity);
        multiply(sums, unscaled, table, map, place, map.stage(place.slice, state.stage),
                 16 * place.row_warp < tile.rows, tile.k_end - k);
        isa::arrive(map.empty_barrier(place.slice, state.stage));
      }
    }

    const SumMap sum_map(tile.rows, tile.tokens, base);
    isa::team_barrier(kConsumerTeam, kWgmmaConsumerWarps * kWarpSize);
    share_sums(sums, tile, place, sum_map, 16 * place.row_warp);
    isa::team_barrier(kConsumerTeam, kWgmmaConsumerWarps * kWarpSize);
    if (Phased && p.partials != nullptr) {
      store_phased_sums(p, tile, place, sum_map);
    } else {
      store_sums<T, min(Tokens / 2, 16)>(p, tile, place, sum_map);
    }
  }

  // The four lanes of a row all read its whole chunk, and each takes one byte of every word.
  // That is the order in which wgmma pairs them with the activations.
  WF_DEVICE static void decode_span(Words<4> (&a)[4], const PairTable& table, unsigned lane,
                                    int weights, int span) {
    WF_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      WF_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int swizzled = weights ^ (2 * span + chunk) * kChunkBytes;
        const auto packed = isa::load_shared<Words<4>>(swizzled + half * 8 * kBoxRowBytes);
        WF_UNROLL
        for (int word = 0; word < 4; ++word) {
          a[2 * chunk + word / 2][word % 2 * 2 + half] = table.decode(packed[word], lane % 4);
        }
      }
    }
  }

  // A warp with no rows still takes part in its warpgroup's wgmma, but reads nothing.
  WF_DEVICE static void multiply(Sums& sums, Sums& unscaled, const PairTable& table,
                                 const WgmmaSharedMap& map, const WarpPlace& place, int stage,
                                 bool reads, int depth) {
    const unsigned row = place.lane / 4;
    const int weights = stage + (16 * place.row_warp + row) * kBoxRowBytes + row * kChunkBytes;
    const int scales =
        stage + map.scales() + place.row_warp * WgmmaSharedMap::kWarpScaleBytes + 8 * row;
    const uint64_t activations = isa::box_descriptor(stage + map.activations(0));
    Words<4> a[4];
    Vector<float, 2> scale;
    // Unrolled, the wide tiles would run out of registers.
    WF_UNROLL_BY(Tokens >= 32 ? 1 : kWgmmaSpans)
    for (int span = 0; span < kWgmmaSpans; ++span) {
      if (Phased && span * kWgmmaSpan >= depth) break;
      if (reads) {
        decode_span(a, table, place.lane, weights, span);
        scale = isa::load_shared<Vector<float, 2>>(scales + 64 * span);
      }
      isa::wgmma_fence();
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int offset = span * Tokens * kBoxRowBytes + 32 * i;
        isa::wgmma<T>(unscaled, a[i], activations + offset / 16, i > 0);
      }
      isa::wgmma_commit();
      isa::wgmma_wait(unscaled);
      WF_UNROLL
      for (int t = 0; t < kTokenTiles; ++t) add_scaled(sums[t], unscaled[t], scale[0], scale[1]);
    }
  }
};

template <Gemm4Variant V>
using WgmmaKernel = Gemm4Wgmma<Storage<V.type>, V.tokens, V.method == Gemm4Method::kPhased>;

}  // namespace wavefit
