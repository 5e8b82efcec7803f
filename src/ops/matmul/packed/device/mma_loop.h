// A warp's share of a small-M GEMM, on mma.sync and through a pipeline of its own.
#pragma once

#include "ops/matmul/packed/device/mma_strips.h"
#include "ops/matmul/packed/device/warp_pipeline.h"

namespace wavefit {

template <class T, PackedCode Code, int Tokens>
class PackedMmaLoop : public WarpLoop<Tokens> {
 public:
  // `memory` is the warp's own, and ends up with its accumulators.
  WF_DEVICE static void run(const PackedParams& p, const PackedWork& work, int memory) {
    Strips strips(p.parts[0].weight, isa::thread_x());
    Pipeline pipeline(p, work, memory);
    pipeline.prefetch();
    isa::pdl_wait();
    pipeline.fill();
    WF_UNROLL
    for (int s = 0; s < StripTile::kStrips; ++s)
      strips.load_factors(s, *work.weights[s], work.batch, work.strips[s]);
    if (strips.has_one_group()) {
      add_blocks<1>(p, work, pipeline, strips);
    } else {
      add_blocks<Strips::kChunks>(p, work, pipeline, strips);
    }
    WF_UNROLL
    for (int s = 0; s < StripTile::kStrips; ++s) {
      // With no K blocks, a factor that is not finite must not count.
      const bool is_idle = !is_integer(Code) && work.end_block == 0;
      store_strip(strips.accumulators(s),
                  is_idle ? Vector<float, 2>{{1.0F, 1.0F}} : strips.row_factors(s), s,
                  isa::thread_x(), memory);
    }
  }

 private:
  using Strips = MmaStrips<T, Code, Tokens>;
  using Pipeline = WarpPipeline<T, Strips::kCells, Tokens>;

  // Where registers allow, a stage is filled again while its K block is multiplied.
  template <int Groups>
  WF_DEVICE static void add_blocks(const PackedParams& p, const PackedWork& work,
                                   Pipeline& pipeline, Strips& strips) {
    constexpr bool kReadsWhole = Groups == 1 || Tokens == 8 || !is_integer(Code);
    const unsigned lane = isa::thread_x();
    typename Strips::Offsets offsets = {
        .cells = static_cast<int>(16 * lane),
        .cell_pitch = Pipeline::kBlockBytes,
        .records = StripTile::kStrips * Pipeline::kBlockBytes + strips.offset_in_record(),
        .record_pitch = p.stage.record_bytes,
        .tokens = {}};
    WF_UNROLL
    for (int t = 0; t < Strips::kTokenTiles; ++t) {
      offsets.tokens[t] = p.stage.activations +
                          PackedStageMap::vector(min(8 * t + lane / 4, work.tokens - 1), lane % 4);
    }
    WF_NO_UNROLL
    for (int block = work.first_block; block < work.end_block; block += p.slices) {
      strips.template add_block<Groups, kReadsWhole>(pipeline.wait(), offsets,
                                                     [&] { pipeline.refill(); });
    }
  }
};

template <PackedVariant V>
using PackedMmaKernel = PackedGemm<PackedMmaLoop<Storage<V.type>, V.code, V.tokens>>;

}  // namespace wavefit
