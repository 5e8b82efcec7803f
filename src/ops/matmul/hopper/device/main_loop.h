// The Hopper main loop. A workgroup stays on its compute unit and takes one tile after another.
//
// One warp schedules tiles, one fills a ring with the right operand, and one or two fill a ring
// with the left. Two consumer warpgroups multiply 64 rows each by as many columns as the tile has.
//
// A source of the left operand says how its ring is filled (Params, feed, kFeederWarps, arrivals,
// kHasMap, kSlotSteps) and gives the consumers slices that are 32 bytes deep (start, read). One
// that deals rows to warps in another order has put_in_order too.
#pragma once

#include "ops/matmul/hopper/device/cluster_join.h"
#include "ops/matmul/hopper/device/line_scales.h"
#include "ops/matmul/hopper/device/promotion.h"
#include "ops/matmul/hopper/device/scaled_left.h"
#include "ops/matmul/hopper/device/stores.h"
#include "ops/matmul/hopper/device/warp_product.h"

namespace wavefit {

template <class T, int MostWidth, template <class, bool, bool> class Source, bool AMnMajor,
          bool BMnMajor>
class HopperGemm {
  using Left = Source<T, AMnMajor, MostWidth == HopperTile::kNarrow>;

 public:
  using Params = typename Left::Params;
  static constexpr int kMaxThreads = HopperTile::kThreads;
  static constexpr int kMinResident = MostWidth == HopperTile::kNarrow ? 2 : 1;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    if (warp == 0) left_ring(p.shape, base).init(Left::arrivals(p), kConsumers);
    if (warp == 1) right_ring(p.shape, base).init(1, kConsumers * p.shape.cluster);
    if (warp == 2) job_queue(base).init(1, kConsumers + 1 + Left::kFeederWarps);
    if (warp == 3 && p.list == nullptr && isa::elected()) {
      if (Left::kHasMap) isa::prefetch_map(p.maps.mma_a);
      if (p.shape.mma_b.box_lines != RingShape::kFitted) isa::prefetch_map(p.maps.mma_b);
    }
    const GemmTile foreseen = warp > kConsumers ? foreseen_tile(p) : GemmTile{};
    if (p.shape.cluster > 1) {
      isa::cluster_barrier();
    } else {
      isa::barrier();
    }
    if (p.shape.early_steps == 0) isa::let_next_kernel_start();

    if (warp < kConsumers) {
      isa::grow_registers<kWide ? 224 : 88>();
      consume(p, base, warp);
    } else {
      isa::shrink_registers<kWide ? 56 : 64>();
      if (warp == kConsumers) {
        JobWriter::run(p, base);
      } else if (warp == kConsumers + 1) {
        BoxFeeder<Side::kRight, BMnMajor, isa::EightBitTypes<T>>::run(p, base, foreseen);
      } else if (warp < kConsumers + 2 + Left::kFeederWarps) {
        Left::feed(p, base, foreseen, isa::thread_x() - (kConsumers + 2) * kWarpSize);
      }
    }
  }

 private:
  static constexpr int kConsumers = HopperTile::kConsumerWarps;
  static constexpr bool kWide = MostWidth == HopperTile::kWide;
  static constexpr bool kPromotes = requires { requires T::kPromotes; };
  static constexpr bool kSumsIntegers =
      !kPromotes && requires { requires T::kLeft == ElementType::kInt8; };
  using Sums = isa::WideAccumulators<MostWidth, std::conditional_t<kSumsIntegers, int32_t, float>>;
  static constexpr int kStepSlices = HopperTile::kDepth / 16;

  // Slices in registers are read half a step at a time, while the other half is multiplied. For a
  // narrow tile, each warp is quicker on its own with mma.sync.
  static constexpr bool kInRegisters = std::is_same_v<typename Left::Slice, Words<4>>;
  static constexpr int kSlices = kInRegisters ? kStepSlices / 2 : kStepSlices;
  static constexpr bool kByWarps = kInRegisters && !kWide && !BMnMajor;
  static constexpr bool kOutruns = !kPromotes && !kByWarps;  // the loop ends before its last sums
  static constexpr int kPromptChunks = !kWide || kPromotes ? MostWidth / 64 : kInRegisters ? 2 : 0;
  static constexpr bool kJoins = has_cluster_join(!kWide, kInRegisters, BMnMajor);
  static constexpr bool kStagesFirst = !kWide || kPromotes;

  WF_DEVICE static void consume(const Params& p, int base, int warp) {
    Left source(p, base, warp);
    const SliceMap<BMnMajor> slices(isa::EightBitTypes<T> && p.b_encoding.preshuffled,
                                    p.shape.mma_b.box_lines, 0);
    const int lane = isa::pinned(isa::fresh_lane());
    const int first_sharer = isa::uniform(p.shape.joins ? isa::rank_in_cluster() : 0);
    Ring mma_a = left_ring(p.shape, base);
    Ring mma_b = right_ring(p.shape, base);
    WarpStores<MostWidth, kPromptChunks> stores(base + p.shape.staging(), warp);
    Sums sums = {};
    isa::wait_for_earlier_kernels();
    WF_NO_UNROLL
    for (Ring queue = job_queue(base);; queue.advance()) {
      queue.wait_until_full();
      const GemmTile& tile = Job::at(queue.slot()).tile;
      const int columns = isa::uniform(tile.columns);
      const int steps = columns > 0 ? isa::uniform(steps_of(p.shape, tile)) : 0;
      const int num_n16_tiles =
          isa::uniform(tile.rows) > warp / 4 * 64 ? ceil_div<unsigned>(columns, 16) : 0;
      source.start(p, tile);
      LineScales<T, MostWidth> scale;
      Held held = {.lane = lane,
                   .first_sharer = first_sharer,
                   .sharers = static_cast<unsigned>(p.shape.cluster)};
      // What a tile needs at its end is loaded while it waits for something else.
      const auto stage = [&] {
        if (columns > 0) stores.stage_bias(queue.slot());
        scale.load(p, tile, steps, 16 * warp, stores.scratch());
      };
      if constexpr (kStagesFirst) stage();
      if constexpr (kPromotes) {
        Promotion<T, MostWidth, Left>(p.shape, source, slices, mma_a, mma_b, held)
            .add(sums, num_n16_tiles, steps);
      } else if constexpr (kByWarps) {
        WarpProduct<T, Left>::add(sums, num_n16_tiles > 0 ? columns : 0, source, mma_a, mma_b, held,
                                  steps);
      } else {
        WF_NO_UNROLL
        for (int step = 0; step < steps || stores.pending(); step += Left::kSlotSteps) {
          if (step < steps)
            multiply(sums, num_n16_tiles, source, slices, mma_a, mma_b, held, step, steps);
          if (stores.pending()) stores.store_next_chunk();
        }
      }
      if constexpr (!kStagesFirst) stage();
      if constexpr (kOutruns) isa::wgmma_wait(sums);
      if (columns == 0) return;
      if constexpr (requires { source.put_in_order(sums, 0, 0); }) {
        if (num_n16_tiles > 0) source.put_in_order(sums, columns, stores.scratch());
      }
      if (kJoins && p.shape.joins &&
          !join_in_cluster(sums, p.schedule.splits, isa::uniform(tile.rows), columns, base, warp))
        return;
      if (steps == 0) {
        isa::clear(sums);
      } else if (kOutruns) {
        held.release(true);
      }
      auto&& values = scale(sums);
      stores.take(values, queue.slot(), queue.empty());
      // Totals start from zero. For other sums this only frees their registers until the next tile.
      if (kPromptChunks > 0 || isa::EightBitTypes<T>) isa::clear(sums);
    }
  }

  // Takes the steps of one slot of the left operand. Its last instructions may still be running.
  WF_DEVICE static void multiply(Sums& sums, int num_n16_tiles, Left& source,
                                 const SliceMap<BMnMajor>& slices, Ring& mma_a, Ring& mma_b,
                                 Held& held, int first_step, int steps) {
    mma_a.wait_until_full();
    // Unrolled, every step's slices would get registers of their own.
    WF_NO_UNROLL
    for (int step = 0; step < Left::kSlotSteps; ++step) {
      if (step > 0 && first_step + step >= steps) break;
      WF_UNROLL
      for (int first = 0; first < kStepSlices; first += kSlices) {
        typename Left::Slice a[kSlices];
        isa::SharedOperand<BMnMajor> b[kSlices];
        source.read(a, mma_a.slot(), step, first);
        slices.read(b, mma_b.slot(), first);
        if (first == 0) mma_b.wait_until_full();
        isa::wgmma_group<T>(sums, num_n16_tiles, a, b, first > 0 || step > 0 || first_step > 0);
        isa::wgmma_wait<1>();
        if (first == 0 && (step > 0 || first_step > 0)) held.release(step == 0);
      }
      held.mma_b = mma_b.empty();
      mma_b.advance();
    }
    held.mma_a = mma_a.empty();
    mma_a.advance();
  }
};

template <template <class, bool, bool> class Source>
struct HopperKernel {
  template <HopperVariant V>
  using For = HopperGemm<std::conditional_t<V.mma_a == ElementType::kBf16, Bf16, Fp16>,
                         V.narrow ? HopperTile::kNarrow : HopperTile::kWide, Source, V.a_mn_major,
                         V.b_mn_major>;
};

template <HopperVariant V>
using Hopper8BitKernel =
    HopperGemm<EightBit<V.mma_a, V.mma_b, V.promotes>,
               V.narrow ? HopperTile::kNarrow : HopperTile::kWide, ScaledLeft, false, false>;

}  // namespace wavefit
