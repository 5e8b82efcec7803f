// The Hopper GEMM kernel for small products. A workgroup knows its tiles from its index, so it
// starts and ends sooner than the persistent kernel. A cluster multicasts both operands, which lets
// tiles be small enough to fill the card without split-K.
//
//   1 to 4 warpgroups   consumers, which each multiply 64 rows of the tile
//   2 warps             the producers of mma_a and mma_b, by TMA
//   the rest            decoders, if mma_a is a quantised weight
#pragma once

#include "ops/matmul/hopper/small/device/consumer.h"
#include "ops/matmul/hopper/small/device/decoding.h"
#include "ops/matmul/hopper/small/device/epilogue.h"

namespace wavefit {

template <SmallVariant V>
class HopperSmall {
 public:
  using Params = std::conditional_t<V.decodes, SmallDecodingParams, SmallParams>;
  static constexpr int kMaxThreads = V.warps(V.max_warpgroups()) * kWarpSize;
  static constexpr int kMinResident = V.resident_warps() * kWarpSize / kMaxThreads;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    const int producer = warp - 4 * p.shape.warpgroups;
    if (producer < 0) {
      init_small_barriers(p.shape, base, warp);
    } else if (producer < SmallTile::kProducerWarps) {
      if (isa::elected()) isa::prefetch_map(producer == 0 ? p.a_map : p.b_map);
    } else if constexpr (V.decodes) {
      Decoding::init_barriers(p, base, producer - SmallTile::kProducerWarps);
    }
    isa::warp_barrier();
    isa::arrive_in_cluster();
    isa::pdl_launch_dependents();
    if (producer < 0) {
      if (V.moves_registers()) isa::grow_registers<160>();
      consume(p, base, warp);
    } else {
      if (V.moves_registers()) isa::shrink_registers<32>();
      if (producer == 1) {
        produce(SmallProducer<false, V.b_mn_major, size_of(V.mma_b)>(p, base));
      } else if constexpr (!V.decodes) {
        if (producer == 0) produce(SmallProducer<true, V.a_mn_major, size_of(V.mma_a)>(p, base));
      } else if (producer == 0) {
        produce(CodeProducer<V.a_mn_major>(p, base));
      } else {
        Decoding::run(p, base, producer - SmallTile::kProducerWarps);
      }
    }
  }

 private:
  using Decoding =
      SmallDecoding<std::conditional_t<V.mma_a == ElementType::kBf16, Bf16, Fp16>, V.a_mn_major>;

  template <class Producer>
  WF_DEVICE static void produce(Producer producer) {
    isa::wait_in_cluster();
    if (isa::elected()) producer.run();
  }

  WF_DEVICE static void consume(const Params& p, int base, int warp) {
    SmallConsumer<V> consumer(p.shape, base, warp);
    if constexpr (V.decodes) Decoding::fill_table(p, base, warp);
    isa::wait_in_cluster();
    WF_NO_UNROLL
    for (int index = 0;;) {
      const GemmTile tile = tile_at(p, index);
      SmallEpilogue<V> epilogue(p, base);
      const OutputTile output = output_of(p, p.matmul, tile);
      epilogue.keep(output);
      isa::pdl_wait();
      bool has_row_scales = false;
      if constexpr (V.decodes) has_row_scales = Decoding::copy_row_scales(p, base, tile);
      epilogue.load_addends(tile, output);
      typename SmallConsumer<V>::Accumulators acc = {};
      consumer.multiply(acc);
      epilogue.store(acc, warp, has_row_scales);
      if (++index == own_tiles(p.shape)) return;
      isa::team_barrier(kConsumerTeam, 128 * p.shape.warpgroups);
    }
  }

  WF_DEVICE static GemmTile tile_at(const Params& p, int index) {
    const auto [row, column, batch] = SmallOrigin::of(p, index);
    return {.batch = batch,
            .row = row,
            .column = column,
            .rows = min(p.matmul.m - row, p.shape.mma_a.tile_rows),
            .columns = min(p.matmul.n - column, p.shape.mma_b.tile_rows),
            .k_begin = 0,
            .k_end = p.matmul.k,
            .partial = GemmTile::kWhole,
            .biased = true};
  }
};

}  // namespace wavefit
