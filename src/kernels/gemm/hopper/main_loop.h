// The Hopper main loop. A workgroup stays on its compute unit and takes one tile after another.
//
// One warp schedules tiles, one fills a ring with the right operand, and one or two fill a ring
// with the left. Two consumer warpgroups multiply 64 rows each by as many columns as the tile has.
//
// A source of the left operand says how its ring is filled (feed, kFeederWarps, arrivals, kHasMap,
// kSlotSteps) and gives the consumers slices that are 32 bytes deep (start, read).
#pragma once

#include "kernels/gemm/hopper/eight_bit.h"
#include "kernels/gemm/hopper/stores.h"
#include "kernels/gemm/hopper/warp_product.h"

namespace wavefit {

template <class T, int MostWidth, template <class, bool> class Source, bool LeftByLines,
          bool RightByLines>
class HopperGemm {
 public:
  using Params = HopperParams;
  static constexpr int kMaxThreads = HopperTile::kThreads;
  static constexpr int kMinResident = MostWidth == HopperTile::kNarrow ? 2 : 1;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    if (warp == 0) left_ring(p.shape, base).init(Left::arrivals(p), kConsumers);
    if (warp == 1) right_ring(p.shape, base).init(1, kConsumers * p.shape.cluster);
    if (warp == 2) job_queue(base).init(1, kConsumers + 1 + Left::kFeederWarps);
    if (warp == 3 && p.list == nullptr && isa::elected()) {
      if (Left::kHasMap) isa::prefetch_map(p.maps.left);
      if (p.shape.right.box_lines != RingShape::kFitted) isa::prefetch_map(p.maps.right);
    }
    const GemmTile foreseen = warp > kConsumers ? foreseen_tile(p) : GemmTile{};
    if (p.shape.cluster > 1) {
      isa::cluster_barrier();
    } else {
      isa::barrier();
    }
    isa::let_next_kernel_start();

    if (warp < kConsumers) {
      isa::grow_registers<kWide ? 224 : 88>();
      consume(p, base, warp);
    } else {
      isa::shrink_registers<kWide ? 56 : 64>();
      if (warp == kConsumers) {
        JobWriter::run(p, base);
      } else if (warp == kConsumers + 1) {
        BoxFeeder<Side::kRight, RightByLines>::run(p, base, foreseen);
      } else if (warp < kConsumers + 2 + Left::kFeederWarps) {
        Left::feed(p, base, foreseen, isa::thread_x() - (kConsumers + 2) * kWarpSize);
      }
    }
  }

 private:
  using Left = Source<T, LeftByLines>;
  static constexpr int kConsumers = HopperTile::kConsumerWarps;
  static constexpr bool kWide = MostWidth == HopperTile::kWide;
  static constexpr bool kPromotes = requires { requires T::kPromotes; };
  static constexpr bool kSumsIntegers =
      !kPromotes && requires { requires T::kLeft == ElementType::kInt8; };
  using Sums = isa::WideSums<MostWidth, std::conditional_t<kSumsIntegers, int32_t, float>>;
  static constexpr int kStepSlices = HopperTile::kDepth / 16;

  // Slices in registers are read half a step at a time, while the other half is multiplied. For a
  // narrow tile, each warp is quicker on its own with mma.sync.
  static constexpr bool kInRegisters = std::is_same_v<typename Left::Slice, Words<4>>;
  static constexpr int kSlices = kInRegisters ? kStepSlices / 2 : kStepSlices;
  static constexpr bool kByWarps = kInRegisters && !kWide && !RightByLines;
  static constexpr bool kOutruns = !kPromotes && !kByWarps;  // the loop ends before its last sums
  static constexpr int kPromptChunks = !kWide || kPromotes ? MostWidth / 64 : kInRegisters ? 2 : 0;

  WF_DEVICE static void consume(const Params& p, int base, int warp) {
    Left source(p, base, warp);
    const int lane = isa::pinned(isa::fresh_lane());
    Ring left = left_ring(p.shape, base);
    Ring right = right_ring(p.shape, base);
    WarpStores<MostWidth, kPromptChunks> stores(base + p.shape.staging(), warp);
    Sums sums = {};
    isa::wait_for_earlier_kernels();
    WF_NO_UNROLL
    for (Ring queue = job_queue(base);; queue.advance()) {
      queue.wait_until_full();
      const GemmTile& tile = Job::at(queue.slot()).tile;
      const int columns = isa::uniform(tile.columns);
      const int steps = columns > 0 ? isa::uniform(steps_of(p.shape, tile)) : 0;
      const int sixteens =
          isa::uniform(tile.rows) > warp / 4 * 64 ? ceil_div<unsigned>(columns, 16) : 0;
      source.start(p, tile);
      Held held = {.lane = lane, .cluster = p.shape.cluster};
      if constexpr (kPromotes) {
        multiply_and_promote(p, sums, sixteens, source, left, right, held, steps);
      } else if constexpr (kByWarps) {
        WarpProduct<T, Left>::add(sums, sixteens > 0 ? columns : 0, source, left, right, held,
                                  steps);
      } else {
        WF_NO_UNROLL
        for (int step = 0; step < steps || stores.pending(); step += Left::kSlotSteps) {
          if (step < steps) multiply(sums, sixteens, source, left, right, held, step, steps);
          if (stores.pending()) stores.store_next_chunk();
        }
      }
      if (columns > 0) stores.stage_bias(queue.slot());
      const auto scale = line_scales(p, tile, steps, warp, stores.scratch());
      if constexpr (kOutruns) isa::wgmma_wait(sums);
      if (columns == 0) return;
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

  // Gives what turns finished sums into the tile's values. The parts of an int8 sum stay exact.
  WF_DEVICE static auto line_scales(const Params& p, const GemmTile& tile, int steps, int warp,
                                    int scratch) {
    if constexpr (isa::EightBitTypes<T>) {
      const bool applies = steps > 0 && !p.shape.has_block_scales &&
                           (!kSumsIntegers || tile.part == GemmTile::kWhole);
      return LineScales<MostWidth>(p, tile, applies, 16 * warp, scratch);
    } else {
      return [](Sums& sums) -> Sums& { return sums; };
    }
  }

  WF_DEVICE static void multiply_and_promote(const Params& p, Sums& totals, int sixteens,
                                             const Left& source, Ring& left, Ring& right,
                                             Held& held, int steps) {
    Promotion<T, MostWidth> promotion;
    WF_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      typename Left::Slice a[kStepSlices];
      source.read(a, left.slot(), 0, 0);
      left.wait_until_full();
      right.wait_until_full();
      promotion.add_step(totals, sixteens, a, right.slot(),
                         p.shape.has_block_scales ? left.slot() + p.shape.block_scales() : 0);
      held.left = left.empty();
      held.right = right.empty();
      isa::warp_barrier();
      held.release(true);
      left.advance();
      right.advance();
    }
  }

  // Takes the steps of one slot of the left operand. Its last instructions may still be running.
  WF_DEVICE static void multiply(Sums& sums, int sixteens, const Left& source, Ring& left,
                                 Ring& right, Held& held, int first_step, int steps) {
    left.wait_until_full();
    // Unrolled, every step's slices would get registers of their own.
    WF_NO_UNROLL
    for (int step = 0; step < Left::kSlotSteps; ++step) {
      if (step > 0 && first_step + step >= steps) break;
      WF_UNROLL
      for (int first = 0; first < kStepSlices; first += kSlices) {
        typename Left::Slice a[kSlices];
        isa::SharedSlice<RightByLines> b[kSlices];
        source.read(a, left.slot(), step, first);
        describe_slices(b, right.slot(), first);
        if (first == 0) right.wait_until_full();
        isa::wgmma_group<T>(sums, sixteens, a, b, first > 0 || step > 0 || first_step > 0);
        isa::wgmma_wait<1>();
        if (first == 0 && (step > 0 || first_step > 0)) held.release(step == 0);
      }
      held.right = right.empty();
      right.advance();
    }
    held.left = left.empty();
    left.advance();
  }
};

}  // namespace wavefit
