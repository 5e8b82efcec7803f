// Fills the small kernel's stages of mma_a from a quantised weight. TMA brings the codes, and many
// warps decode them into the layout that TMA gives a 16-bit operand, so the consumers see no
// difference. Decoding into registers would leave a small tile with too few warps to hide its
// latency.
#pragma once

#include "ops/matmul/common/device/tile.h"
#include "ops/matmul/hopper/small/device/code_copies.h"
#include "ops/matmul/hopper/small/device/producer.h"
#include "ops/matmul/hopper/small/device/row_decoders.h"

namespace wavefit {

// The "empty" barrier follows it.
WF_DEVICE int codes_full_barrier(int base, int stage) {
  return base + SmallShape::kCodeBarriers + 16 * stage;
}

template <bool MnMajor>
WF_DEVICE StoredPlace origin_of(const SmallShape& shape, const StageCursor& cursor) {
  const int row = cursor.row();
  return MnMajor ? StoredPlace{cursor.k(shape), row} : StoredPlace{row, cursor.k(shape)};
}

template <bool MnMajor>
class CodeProducer {
 public:
  WF_DEVICE CodeProducer(const SmallDecodingParams& p, int base)
      : p_(p), base_(base), cursor_(p, 0) {
    if (p.is_packed && isa::elected()) isa::prefetch_map(p.record_map);
  }

  // One thread calls this, before the PDL wait.
  WF_DEVICE void run() {
    const CodeStages& codes = p_.shape.codes;
    PipelineState state;
    isa::pdl_wait();
    WF_NO_UNROLL
    for (int index = 0; cursor_.exists(); ++index, cursor_.advance(p_, 1)) {
      const StoredPlace origin = origin_of<MnMajor>(p_.shape, cursor_);
      const int full = codes_full_barrier(base_, state.stage);
      const int address = base_ + codes.offset + state.stage * codes.stage_bytes;
      if (index >= codes.stages) isa::wait_for_phase(full + 8, state.parity ^ 1);
      copy_codes(p_, origin, address, full);
      isa::arrive_expecting(full, codes.bytes);
      state.advance(codes.stages);
    }
  }

 private:
  const SmallDecodingParams& p_;
  int base_;
  StageCursor cursor_;
};

template <class T, bool MnMajor>
class SmallDecoding {
  using Params = SmallDecodingParams;

 public:
  // Every decoder warp calls this, and then run().
  WF_DEVICE static void init_barriers(const Params& p, int base, int warp) {
    constexpr int kWarps = 4;  // that any workgroup has
    if (warp >= kWarps || !isa::elected()) return;
    WF_NO_UNROLL
    for (int stage = warp; stage < p.shape.codes.stages; stage += kWarps) {
      isa::init_barrier(codes_full_barrier(base, stage), 1);
      isa::init_barrier(codes_full_barrier(base, stage) + 8, p.shape.codes.team_warps);
    }
    isa::publish_to_async_units();
  }

  WF_DEVICE static void run(const Params& p, int base, int warp) {
    if (warp >= p.shape.codes.warps()) return;
    if (!p.is_packed) return decode<CodedRowDecoder<T, MnMajor>>(p, base, warp);
    with_decoding<T, MnMajor>(p.decoding, [&]<PackedDecoding Decoding>() {
      decode<PackedRowDecoder<T, MnMajor, Decoding>>(p, base, warp);
    });
  }

  // The consumers call this.
  WF_DEVICE static void fill_table(const Params& p, int base, int warp) {
    if (p.is_packed) return;
    const TableTeam team = table_team(p.shape);
    PairTable(base + p.shape.codes.tables, isa::fresh_lane())
        .fill<T>(p.codebook, warp, team.range_warps);
    const Fp16Range<T> range = team.fp16_range<T>(p, base);
    if (range.applies()) isa::pdl_wait();
    range.share(p.weight);
    isa::arrive_at_team_barrier(TableTeam::kTeam, team.threads);
  }

  // The consumers call this too. Gives whether there are any.
  WF_DEVICE static bool copy_row_scales(const Params& p, int base, const GemmTile& tile) {
    if (MnMajor || !p.packed.format.has_global_scales()) return false;
    const int own = isa::thread_x();
    isa::copy_word_if(own < tile.rows,
                      base + SmallShape::kAddends + AddendMap::kRowScales + 4 * own,
                      global_scales_of(p.packed, (tile.row + own) >> 4) + 4 * packed::slot_of(own));
    return true;
  }

 private:
  template <class Decoder>
  WF_DEVICE static void decode(const Params& p, int base, unsigned warp) {
    const SmallShape& shape = p.shape;
    const CodeStages& codes = shape.codes;
    const auto team = static_cast<int>(warp / codes.team_warps);
    const unsigned box_row = warp % codes.team_warps * kWarpSize + isa::fresh_lane();
    const StoredPlace own = {static_cast<int>(box_row % shape.mma_a.box_rows),
                             static_cast<int>(box_row / shape.mma_a.box_rows) * kBoxColumns};
    const int target =
        base + shape.mma_a.offset + static_cast<int>(box_row * kBoxRowBytes + box_row % 8 * 16);
    StageCursor cursor(p, team);
    const auto place = [&] {
      const StoredPlace origin = origin_of<MnMajor>(shape, cursor);
      return StoredPlace{origin.row + own.row, origin.column + own.column};
    };
    const int thread = static_cast<int>(warp) * kWarpSize + isa::fresh_lane();
    isa::wait_in_cluster();
    isa::pdl_wait();
    typename Decoder::Ahead ahead = Decoder::load(p, place());
    const Decoder decoder(p, base, own, thread);
    if (thread == 0) isa::store_shared(base + SmallShape::kGain, decoder.gain());
    PipelineState from = {team};
    PipelineState to = {team};
    WF_NO_UNROLL
    while (cursor.exists()) {
      const int codes_full = codes_full_barrier(base, from.stage);
      isa::wait_for_phase(codes_full, from.parity);
      const auto taken = decoder.take(base + codes.offset + from.stage * codes.stage_bytes,
                                      origin_of<MnMajor>(shape, cursor).column, ahead);
      cursor.advance(p, codes.teams);
      if (cursor.exists()) ahead = Decoder::load(p, place());
      const int address = target + to.stage * shape.stage_bytes;
      isa::wait_for_phase(empty_barrier(base, to.stage), to.parity ^ 1);
      decoder.decode(taken, [address](int index, const Words<4>& vector) {
        isa::store_shared(address ^ 16 * index, vector);
      });
      isa::publish_to_async_units();
      isa::warp_barrier();
      // The codes are released only now, since an arrival can overtake loads that are not yet used.
      if (isa::elected()) {
        isa::arrive(full_barrier(base, to.stage));
        isa::arrive(codes_full + 8);
      }
      from.advance(codes.stages, codes.teams);
      to.advance(shape.stages, codes.teams);
    }
  }
};

}  // namespace wavefit
