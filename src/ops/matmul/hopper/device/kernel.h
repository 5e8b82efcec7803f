// The Hopper GEMM kernel: persistent and warp-specialised. With pipeline.h it is the whole dense
// TMA path. A and B are wgmma's operands, which are the caller's exchanged under swap_ab.
//
//   warps 0-7    consumers: two warpgroups, which each multiply and store 64 rows of the tile
//   warp 8       the tile scheduler, which writes work tiles to a queue
//   warp 9       the producer of B, by TMA
//   warps 10-11  the producers of A: TmaLoaderA, or one of loader_*.h
#pragma once

#include "ops/matmul/common/device/dense_scheduler.h"
#include "ops/matmul/common/device/group_scheduler.h"
#include "ops/matmul/hopper/device/addends.h"
#include "ops/matmul/hopper/device/cluster_reduce.h"
#include "ops/matmul/hopper/device/epilogue.h"
#include "ops/matmul/hopper/device/fixed_width_loop.h"
#include "ops/matmul/hopper/device/mma_sync_loop.h"
#include "ops/matmul/hopper/device/pipeline.h"
#include "ops/matmul/hopper/device/promotion.h"
#include "ops/matmul/hopper/device/tile_counter.h"

namespace wavefit {

// ---- The tile scheduler ----

WF_DEVICE int worker_index(const HopperParams& p) {
  if (p.shape.cluster_reduce)
    return isa::rank_in_cluster() * p.schedule.split_tiles + isa::cluster_index();
  return isa::workgroup_x() >> (p.shape.cluster - 1);
}

WF_DEVICE GemmTile own_share(const HopperShape& shape, GemmTile tile) {
  const int skipped = cluster_rank(shape) * HopperTile::kBlockM;
  tile.row += skipped;
  tile.rows = clamp(tile.rows - skipped, 0, HopperTile::kBlockM);
  return tile;
}

// The first work tile, or one with no columns if that depends on device memory. Producers compute
// it during barrier set-up, and so start a microsecond sooner.
WF_DEVICE GemmTile first_tile_of(const HopperParams& p) {
  return is_dense(p) ? own_share(p.shape, dense_tile(p, worker_index(p))) : GemmTile{};
}

template <bool Gated>
class TileScheduler {
 public:
  WF_DEVICE static void run(const HopperParams& p, int base) {
    Pipeline queue = work_queue(base);
    const int worker = worker_index(p);
    const int workers = isa::grid_x() >> (p.shape.cluster - 1);
    if (!Gated && is_dense(p)) {
      TileCounter counter;
      WF_NO_UNROLL
      for (int index = worker; index < p.schedule.work_tiles();) {
        GemmTile tile = dense_tile(p, index);
        if (p.shape.cluster_reduce) tile.partial = GemmTile::kWhole;  // reduced before it is stored
        write(p, base, queue, tile);
        index = p.tile_counter != nullptr ? counter.next(p, base, workers) : index + workers;
      }
    } else {
      const int group = isa::thread_x() % kWarpSize * kWarpSize;
      if (p.list == nullptr && group < p.matmul.batches) isa::prefetch_line(p.matmul.ends + group);
      isa::pdl_wait();
      if (has_bad_offsets(p.matmul)) {
        fill_with_nan(isa::opaque_reference(p.matmul), isa::fresh_lane(), kWarpSize);
      } else {
        write_groups(p, base, queue, worker, workers);
      }
    }
    queue.wait_until_empty();
    if (isa::elected()) {
      isa::shared_object<WorkTile>(queue.stage()).tile.columns = 0;
      isa::arrive(queue.full());
    }
  }

 private:
  WF_DEVICE static void write_groups(const HopperParams& p, int base, Pipeline& queue, int worker,
                                     int workers) {
    GroupScheduler<true> groups;
    Group group;
    TileCounter counter;
    int stride = 2 * (workers - worker) - 1;
    WF_NO_UNROLL
    for (int index = worker; groups.find(p, index, group); stride = 2 * workers - stride) {
      GemmTile tile = group.tile(index, p.schedule.raster_group);
      if (Gated && !p.shape.activation.interleaved) {
        tile = gate_of(tile);
        write(p, base, queue, tile);
        if (p.tile_counter != nullptr) counter.wait(base);
        tile.row += p.matmul.m / 2;
      }
      write(p, base, queue, tile);
      // Back and forth, so that no worker keeps getting the same part of each round.
      index = p.tile_counter != nullptr ? counter.next(p, base, workers) : index + stride;
    }
  }

  WF_DEVICE static void write(const HopperParams& p, int base, Pipeline& queue,
                              const GemmTile& tile) {
    queue.wait_until_empty();
    if (isa::elected()) {
      WorkTile& work = isa::shared_object<WorkTile>(queue.stage());
      work.tile = own_share(p.shape, tile);
      // Not matmul_of, whose copy would take more registers than this warp has.
      const OutputTile output =
          (p.list == nullptr ? output_of(p, p.matmul, tile)
                             : output_of(p, p.list[tile.batch], tile))
              .rows(cluster_rank(p.shape) * HopperTile::kBlockM, HopperTile::kBlockM);
      work.output = output;
      work.path = path_for(p.shape, tile, output);
      if constexpr (Gated) point_at_activations(work, p, tile.row);
      isa::arrive(queue.full());
    }
    isa::warp_barrier();
    if (has_addends(p))
      load_addends(p, WorkTile::at(queue.stage()), addend_pipeline(p.shape, base, queue));
    queue.advance();
  }

  WF_DEVICE static void load_addends(const HopperParams& p, const WorkTile& work,
                                     const Pipeline& addends) {
    const int lane = isa::fresh_lane();
    isa::pdl_wait();
    BiasShare<AddendMap::kLength / kWarpSize> bias;
    if (work.has_staged_bias()) bias.load(work.output, lane, kWarpSize);
    addends.wait_until_empty();
    if (p.shape.has_row_scales() && work.tile.k_end > work.tile.k_begin)
      copy_scales(p, work.tile, addends.stage(), lane, kWarpSize);
    isa::commit_copies();
    if (work.has_staged_bias()) bias.store(work.output.bias.type, addends.stage(), lane, kWarpSize);
    isa::wait_for_copies<0>();
    release(addends.full());
  }
};

// ---- The kernel ----

template <class T, int MaxWidth, template <class, bool, bool> class Loader, bool AMnMajor,
          bool BMnMajor, bool Gated>
class HopperGemm {
  using LoaderA = Loader<T, AMnMajor, MaxWidth == HopperTile::kNarrow>;

  static_assert(MaxWidth == HopperTile::kNarrow || MaxWidth == HopperTile::kWide);
  static_assert(!isa::EightBitTypes<T> || !(AMnMajor || BMnMajor), "8-bit wgmma is K-major");
  static_assert(LoaderA::kProducerWarps <= 2, "one warpgroup schedules and loads A and B");

 public:
  using Params = typename LoaderA::Params;
  static constexpr int kMaxThreads = HopperTile::kThreads;
  static constexpr int kMinResident = MaxWidth == HopperTile::kNarrow ? 2 : 1;

  WF_DEVICE static void run(const Params& p) {
    // 1. Shared memory, at the offsets in HopperShape:
    //    barriers | work queue | stages of A | stages of B | staging | addends | 4-bit tables
    const int base = isa::shared_base();
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);

    // 2. Set up the barriers, and prefetch the tensor maps.
    if (warp < kConsumers && isa::elected()) {
      a_pipeline(p.shape, base).init(warp, LoaderA::arrivals(p), kConsumers);
      b_pipeline(p.shape, base).init(kConsumers - 1 - warp, 1, kConsumers * p.shape.cluster);
      work_queue(base).init(warp, 1, kConsumers + 1 + LoaderA::kProducerWarps);
      addend_pipeline(p.shape, base, work_queue(base)).init(kConsumers - 1 - warp, 1, kConsumers);
      if constexpr (requires { LoaderA::init_barriers(p, base, warp); })
        LoaderA::init_barriers(p, base, warp);
      isa::publish_to_async_units();
    }
    if (warp == kConsumers && isa::elected()) {
      TileCounter::init(base);
      if (LoaderA::kHasMap && p.list == nullptr) isa::prefetch_map(p.maps.mma_a);
      if (p.shape.mma_b.box_rows != PipelineShape::kPerWidth && p.list == nullptr)
        isa::prefetch_map(p.maps.mma_b);
    }
    isa::warp_barrier();
    const GemmTile first_tile = warp > kConsumers ? first_tile_of(p) : GemmTile{};
    if (p.shape.cluster > 1) {
      isa::cluster_barrier();
    } else {
      isa::barrier();
    }
    if (p.shape.pdl_k_blocks == 0) isa::pdl_launch_dependents();

    // 3. Specialise the warps. The producer warpgroup gives its registers to the consumers.
    if (warp < kConsumers) {
      isa::grow_registers<kWide ? 224 : 88>();
      consume(p, base, warp);
    } else {
      isa::shrink_registers<kWide ? 56 : 64>();
      if (warp == kConsumers) {
        TileScheduler<Gated>::run(p, base);
      } else if (warp == kConsumers + 1) {
        TmaProducer<MmaOperand::kB, BMnMajor, isa::EightBitTypes<T>>::run(p, base, first_tile);
      } else if (warp < kConsumers + 2 + LoaderA::kProducerWarps) {
        LoaderA::produce(p, base, first_tile, isa::thread_x() - (kConsumers + 2) * kWarpSize);
      }
    }
  }

 private:
  static constexpr int kConsumers = HopperTile::kConsumerWarps;
  static constexpr bool kWide = MaxWidth == HopperTile::kWide;
  static constexpr bool kPromotes = requires { requires T::kPromotes; };
  static constexpr bool kIntegerAcc =
      !kPromotes && requires { requires T::kTypeA == ElementType::kInt8; };
  using Accumulators =
      isa::WideAccumulators<MaxWidth, std::conditional_t<kIntegerAcc, int32_t, float>>;
  static constexpr int kKSteps = HopperTile::kBlockK / 16;

  // Fragments in registers are read half a K block at a time, while the other half is multiplied.
  static constexpr bool kInRegisters = std::is_same_v<typename LoaderA::Fragment, Words<4>>;
  static constexpr int kGroupKSteps = kInRegisters ? kKSteps / 2 : kKSteps;
  static constexpr bool kHasFixedWidths = requires { requires LoaderA::kDecodesQuickly; };
  static constexpr bool kUsesMmaSync = kInRegisters && !kWide && !BMnMajor && !kHasFixedWidths;
  // When the main loop ends.
  static constexpr bool kWgmmaInFlight = !kPromotes && !kUsesMmaSync && !kHasFixedWidths;
  static constexpr int kEagerChunks = !kWide || kPromotes ? MaxWidth / 64 : kInRegisters ? 2 : 0;
  static constexpr bool kHasClusterReduce =
      !Gated && has_cluster_reduce(!kWide, kInRegisters, BMnMajor);

  WF_DEVICE static void consume(const Params& p, int base, int warp) {
    LoaderA loader(p, base, warp);
    const SmemDesc<BMnMajor> b_desc(isa::EightBitTypes<T> && p.b_encoding.preshuffled,
                                    p.shape.mma_b.box_rows, 0);
    const int lane = isa::pinned(isa::fresh_lane());
    const int first_rank = isa::uniform(p.shape.cluster_reduce ? isa::rank_in_cluster() : 0);
    Pipeline mma_a = a_pipeline(p.shape, base);
    Pipeline mma_b = b_pipeline(p.shape, base);
    WarpEpilogue<MaxWidth, kEagerChunks, !kInRegisters && !Gated, Gated> epilogue(
        base + p.shape.staging(), warp);
    Accumulators acc = {};
    isa::pdl_wait();
    WF_NO_UNROLL
    for (Pipeline queue = work_queue(base);; queue.advance()) {
      // 4. Take the next work tile.
      queue.wait_until_full();
      const GemmTile& tile = WorkTile::at(queue.stage()).tile;
      int columns = isa::uniform(tile.columns);
      const int k_blocks = columns > 0 ? isa::uniform(k_blocks_of(p.shape, tile)) : 0;
      const int num_n16_tiles =
          isa::uniform(tile.rows) > warp / 4 * 64 ? ceil_div<unsigned>(columns, 16) : 0;
      loader.start(p, tile);
      HeldStages held = {.lane = lane,
                         .first_rank = first_rank,
                         .cluster_size = static_cast<unsigned>(p.shape.cluster)};
      epilogue.start(queue.stage());

      // 5. The main loop. The last form is the usual one: wgmma, with the previous tile's stores
      //    between its K blocks.
      if constexpr (kPromotes) {
        Promotion<T, MaxWidth, LoaderA>(p.shape, loader, b_desc, mma_a, mma_b, held)
            .add(acc, num_n16_tiles, k_blocks);
      } else if constexpr (kHasFixedWidths) {
        FixedWidthLoop<T, MaxWidth, LoaderA>(loader, b_desc, mma_a, mma_b, held)
            .add(acc, columns, k_blocks, epilogue);
      } else if constexpr (kUsesMmaSync) {
        MmaSyncLoop<T, LoaderA>::add(acc, num_n16_tiles > 0 ? columns : 0, loader, mma_a, mma_b,
                                     held, k_blocks);
        columns = isa::uniform(tile.columns);  // that loop has no register to keep it in
      } else {
        WF_NO_UNROLL
        for (int k_block = 0; k_block < k_blocks || epilogue.pending() || epilogue.wants_output();
             k_block += LoaderA::kStageKBlocks) {
          if (k_block < k_blocks)
            mma_stage(acc, num_n16_tiles, loader, b_desc, mma_a, mma_b, held, k_block, k_blocks);
          if (epilogue.pending()) {
            epilogue.store_next_chunk();
          } else if (epilogue.wants_output()) {
            epilogue.load_next_chunk(queue.stage());
          }
        }
      }
      if constexpr (kWgmmaInFlight) isa::wgmma_wait(acc);
      if (columns == 0) return;

      // 6. Undo what the loader did to the rows, and reduce split-K partials within the cluster.
      if constexpr (requires { loader.rescale(acc, p, base); }) loader.rescale(acc, p, base);
      if constexpr (requires { loader.reorder_rows(acc, 0, 0); }) {
        if (num_n16_tiles > 0) loader.reorder_rows(acc, columns, epilogue.scratch());
      }
      if (kHasClusterReduce && p.shape.cluster_reduce &&
          !reduce_in_cluster(acc, p.schedule.splits, isa::uniform(tile.rows), columns, base, warp))
        return;
      if (k_blocks == 0) {
        isa::clear(acc);
      } else if (kWgmmaInFlight) {
        held.release(true);
      }

      // 7. The epilogue.
      const Pipeline stage = addend_pipeline(p.shape, base, queue);
      if (has_addends(p)) stage.wait_until_full();
      const Addends<MaxWidth> addends(stage.stage(), 16 * warp, columns);
      auto&& values = scaled(acc, addends, p, tile, k_blocks);
      if (has_addends(p)) {
        const WorkTile& work = WorkTile::at(queue.stage());
        if (work.has_staged_bias()) addends.add_bias(values, bias_is_by_row(work.output));
        release(stage.empty());
      }
      epilogue.take(values, queue.stage(), queue.empty());
      // Promotion adds to zeros. Elsewhere this only frees the registers until the next tile.
      if (kEagerChunks > 0 || isa::EightBitTypes<T>) isa::clear(acc);
    }
  }

  // int8 partials stay exact, and get no scales.
  WF_DEVICE static decltype(auto) scaled(Accumulators& acc, const Addends<MaxWidth>& addends,
                                         const Params& p, const GemmTile& tile, int k_blocks) {
    if constexpr (isa::EightBitTypes<T>) {
      return addends.scaled(acc, k_blocks > 0 && p.shape.has_row_scales() &&
                                     (!kIntegerAcc || tile.partial == GemmTile::kWhole));
    } else {
      return acc;
    }
  }

  // Multiplies the K blocks of one stage of mma_a. Its last wgmma may still be running on return.
  WF_DEVICE static void mma_stage(Accumulators& acc, int num_n16_tiles, LoaderA& loader,
                                  const SmemDesc<BMnMajor>& b_desc, Pipeline& mma_a,
                                  Pipeline& mma_b, HeldStages& held, int first_block,
                                  int k_blocks) {
    mma_a.wait_until_full();
    // Unrolled, each K block's fragments would get registers of their own.
    WF_NO_UNROLL
    for (int k_block = 0; k_block < LoaderA::kStageKBlocks; ++k_block) {
      if (k_block > 0 && first_block + k_block >= k_blocks) break;
      WF_UNROLL
      for (int k_step = 0; k_step < kKSteps; k_step += kGroupKSteps) {
        typename LoaderA::Fragment a[kGroupKSteps];
        isa::SharedOperand<BMnMajor> b[kGroupKSteps];
        loader.read(a, mma_a.stage(), k_block, k_step);
        b_desc.read(b, mma_b.stage(), k_step);
        if (k_step == 0) mma_b.wait_until_full();
        isa::wgmma_group<T>(acc, num_n16_tiles, a, b, k_step > 0 || k_block > 0 || first_block > 0);
        isa::wgmma_wait<1>();
        // The previous K block's wgmma has now finished with its stages.
        if (k_step == 0 && (k_block > 0 || first_block > 0)) held.release(k_block == 0);
      }
      held.mma_b = mma_b.empty();
      mma_b.advance();
    }
    held.mma_a = mma_a.empty();
    mma_a.advance();
  }
};

template <template <class, bool, bool> class Loader>
struct HopperKernel {
  template <HopperVariant V>
  using For = HopperGemm<std::conditional_t<V.mma_a == ElementType::kBf16, Bf16, Fp16>,
                         V.narrow ? HopperTile::kNarrow : HopperTile::kWide, Loader, V.a_mn_major,
                         V.b_mn_major, V.gated>;
};

}  // namespace wavefit
