// A 4-bit GEMM for few tokens that adds along K in the order of Hopper's main loops, and so gives
// their bits. mma.sync rounds as wgmma does.
//
// Each 16 rows of the weight have a chain of warps, which take its stages in turn. They decode at
// the same time, but multiply one after another, and hand the accumulators on. The last warp of the
// workgroup is the producer.
#pragma once

#include "ops/matmul/hopper/device/exact_store.h"
#include "ops/matmul/hopper/small/device/code_copies.h"
#include "ops/matmul/hopper/small/device/producer.h"
#include "ops/matmul/hopper/small/device/strip_decoders.h"

namespace wavefit {

template <ChainedVariant V>
class HopperChained {
 public:
  using Params = SmallDecodingParams;
  static constexpr int kMaxThreads = (ChainedTile::kMaxWarps + 1) * kWarpSize;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    const int warps = p.shape.codes.warps();
    if (isa::elected()) warp < warps ? init_barriers(p.shape, base, warp) : prefetch(p);
    isa::barrier();
    isa::pdl_launch_dependents();
    if (warp == warps) {
      isa::pdl_wait();
      if (isa::elected()) produce(p, base);
      return;
    }
    const Link link = {static_cast<int>(static_cast<unsigned>(warp) % p.shape.codes.team_warps),
                       static_cast<int>(static_cast<unsigned>(warp) / p.shape.codes.team_warps),
                       warp};
    Accumulators acc = {};
    Vector<float, 2> gains = {};
    if (p.is_packed) {
      with_decoding<T, false>(p.decoding, [&]<PackedDecoding Decoding>() {
        gains = add<PackedStripDecoder<T, Decoding>>(acc, p, base, link);
      });
    } else {
      gains = add<CodedStripDecoder<T>>(acc, p, base, link);
    }
    if (static_cast<unsigned>(p.shape.tile_stages - 1) % p.shape.codes.teams ==
        static_cast<unsigned>(link.turn))
      store(acc, gains, p, base, link);
  }

 private:
  using T = Storage<V.type>;
  static constexpr int kTokenTiles = V.tokens / 8;
  static constexpr int kChunks = ChainedTile::kStageK / 32;
  using Accumulators = Vector<float, 4>[kTokenTiles];

  // A warp's place.
  struct Link {
    int strip;
    int turn;
    int warp;
  };

  WF_DEVICE static int first_row(const Params& p) {
    return isa::workgroup_x() * p.shape.mma_a.tile_rows;
  }

  // The accumulators pass through it, and then the epilogue takes it.
  WF_DEVICE static int scratch(const Params& p, int base, const Link& link) {
    static_assert(sizeof(Accumulators) * kWarpSize <= ChainedTile::kScratchBytes &&
                  kExactStagingBytes <= ChainedTile::kScratchBytes);
    return base + p.shape.staging + link.strip * ChainedTile::kScratchBytes;
  }

  WF_DEVICE static void init_barriers(const SmallShape& shape, int base, int warp) {
    WF_NO_UNROLL
    for (int stage = warp; stage < shape.stages; stage += shape.codes.warps()) {
      isa::init_barrier(full_barrier(base, stage), 1);
      isa::init_barrier(empty_barrier(base, stage), shape.codes.team_warps);
    }
    isa::publish_to_async_units();
  }

  WF_DEVICE static void prefetch(const Params& p) {
    isa::prefetch_map(p.b_map);
    WF_NO_UNROLL
    for (int stage = 0; stage < p.shape.codes.prefetched; ++stage)
      prefetch_codes(p, {first_row(p), stage * ChainedTile::kStageK});
  }

  WF_DEVICE static void produce(const Params& p, int base) {
    const SmallShape& shape = p.shape;
    PipelineState state;
    WF_NO_UNROLL
    for (int index = 0; index < shape.tile_stages; ++index, state.advance(shape.stages)) {
      const int k = index * ChainedTile::kStageK;
      const int stage = base + state.stage * shape.stage_bytes;
      const int full = full_barrier(base, state.stage);
      if (index >= shape.stages)
        isa::wait_for_phase(empty_barrier(base, state.stage), state.parity ^ 1);
      copy_codes(p, {first_row(p), k}, stage + shape.codes.offset, full);
      WF_UNROLL
      for (int box = 0; box < ChainedTile::kKBlocks; ++box)
        isa::tma_load(stage + shape.mma_b.offset + box * shape.mma_b.box_pitch, p.b_map,
                      {k + box * kBoxColumns, 0}, full);
      isa::arrive_expecting(full, shape.codes.bytes + shape.mma_b.bytes);
    }
  }

  // Takes this warp's turns. Gives the factors that the rows' sums still need.
  template <class Decoder>
  WF_DEVICE static Vector<float, 2> add(Accumulators& acc, const Params& p, int base,
                                        const Link& link) {
    constexpr int kFirstLink = TableTeam::kTeam + 1;  // the named barrier at which warp 0 waits
    const SmallShape& shape = p.shape;
    const int turns = shape.codes.teams;
    const int next_warp = link.turn + 1 < turns ? link.warp + shape.codes.team_warps : link.strip;
    const int handed = scratch(p, base, link) + 16 * isa::fresh_lane();
    const auto origin = [&](int index) {
      return StoredPlace{first_row(p) + 16 * link.strip, index * ChainedTile::kStageK};
    };
    Decoder::prepare(p, base, origin(link.turn));
    isa::pdl_wait();
    typename Decoder::Ahead ahead = Decoder::load(p, origin(link.turn));
    const Decoder decoder(p, base, link.strip);
    PipelineState state = {link.turn};
    WF_NO_UNROLL
    for (int index = link.turn; index < shape.tile_stages;
         index += turns, state.advance(shape.stages, turns)) {
      const int stage = base + state.stage * shape.stage_bytes;
      const typename Decoder::Ahead now = ahead;
      ahead = Decoder::load(p, origin(index + turns));
      isa::wait_for_phase(full_barrier(base, state.stage), state.parity);
      StripFragments frags;
      decoder.decode(frags, stage + shape.codes.offset, now);
      // Or the compiler would decode between the multiplications, which hold up the whole chain.
      WF_UNROLL
      for (int i = 0; i < 8 * kChunks; ++i) frags[i / 4][i % 4] = isa::opaque(frags[i / 4][i % 4]);
      isa::wait_for_phase(full_barrier(base, state.stage), state.parity);
      multiply(acc, frags, shape.mma_b, stage, [&] {
        if (turns == 1 || index == 0) return;
        isa::team_barrier(kFirstLink + link.warp, 2 * kWarpSize);
        WF_UNROLL
        for (int t = 0; t < kTokenTiles; ++t)
          acc[t] = isa::load_shared<Vector<float, 4>>(handed + 16 * kWarpSize * t);
      });
      if (turns > 1 && index + 1 < shape.tile_stages) {
        WF_UNROLL
        for (int t = 0; t < kTokenTiles; ++t)
          isa::store_shared(handed + 16 * kWarpSize * t, acc[t]);
        isa::arrive_at_team_barrier(kFirstLink + next_warp, 2 * kWarpSize);
      }
      release(empty_barrier(base, state.stage));
    }
    return decoder.gains();
  }

  // The tokens are loaded ahead, so that only the multiplications wait for each other.
  template <class Receive>
  WF_DEVICE static void multiply(Accumulators& acc, const StripFragments& frags,
                                 const SmallOperand& tokens, int stage, const Receive& receive) {
    const int lane = isa::fresh_lane();
    const int own = stage + tokens.offset + lane % 8 * kBoxRowBytes + (lane / 8 ^ lane % 8) * 16;
    constexpr int kHeld = V.tokens == 8 ? 5 : V.tokens == 16 ? 3 : 2;  // chunks, as registers allow
    Words<4> b[kHeld][kTokenTiles];
    const auto load = [&](int chunk) {
      WF_UNROLL
      for (int t = 0; t < kTokenTiles; ++t)
        b[chunk % kHeld][t] = isa::load_matrices((own ^ chunk % 2 * 64) +
                                                 chunk / 2 * tokens.box_pitch + t * kBoxAlignment);
    };
    WF_UNROLL
    for (int chunk = 0; chunk + 1 < kHeld; ++chunk) load(chunk);
    receive();
    WF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk + kHeld - 1 < kChunks) load(chunk + kHeld - 1);
      WF_UNROLL
      for (int i = 0; i < 2 * kTokenTiles; ++i) {
        const int step = i / kTokenTiles;
        const Words<4>& pairs = b[chunk % kHeld][i % kTokenTiles];
        isa::mma_16x8x16<T>(acc[i % kTokenTiles], frags[2 * chunk + step], pairs[2 * step],
                            pairs[2 * step + 1]);
      }
    }
  }

  WF_DEVICE static void store(const Accumulators& acc, const Vector<float, 2>& gains,
                              const Params& p, int base, const Link& link) {
    const int row = first_row(p) + 16 * link.strip;
    if (row >= p.matmul.m) return;
    const GemmTile tile = {.batch = 0,
                           .row = row,
                           .column = 0,
                           .rows = min(p.matmul.m - row, 16),
                           .columns = p.matmul.n,
                           .k_begin = 0,
                           .k_end = p.matmul.k,
                           .partial = GemmTile::kWhole,
                           .biased = true};
    const OutputTile output = output_of(p, p.matmul, tile);
    isa::WideAccumulators<64> values = {};
    WF_UNROLL
    for (int i = 0; i < 4 * kTokenTiles; ++i)
      values.values[i] = acc[i / 4][i % 4] * gains[i / 2 % 2];
    const auto read = [&] { return output; };
    isa::warp_barrier();
    if (output.row_major) {
      store_exactly<true, 1>(values, V.tokens, 0, scratch(p, base, link), read);
    } else {
      store_exactly<false, 1>(values, V.tokens, 0, scratch(p, base, link), read);
    }
  }
};

}  // namespace wavefit
