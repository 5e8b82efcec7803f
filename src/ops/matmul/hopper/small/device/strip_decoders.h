// A warp's part in decoding a stage of the chained kernel: 16 rows of the weight, into the
// fragments of mma.sync. A decoder loads what it needs from global memory a stage ahead.
#pragma once

#include "ops/matmul/hopper/device/loader_4bit.h"
#include "ops/matmul/hopper/small/device/weight_scales.h"

namespace wavefit {

using StripFragments = Words<4>[ChainedTile::kStageK / 16];

// For NF4 and FP4. Each of a row's four lanes loads the scales of one K block.
template <class T>
class CodedStripDecoder {
  using Scales = CodedScales<T, false>;

 public:
  struct Ahead {
    typename Scales::Loaded rows[2];
  };

  // `origin` is the strip's.
  WF_DEVICE static void prepare(const SmallDecodingParams& p, int base, StoredPlace origin) {
    WF_UNROLL
    for (int i = 0; i < 2; ++i) Scales::prefetch(p, own_place(origin, i), isa::thread_x());
    PairTable(base + p.shape.codes.tables, isa::fresh_lane())
        .fill<T>(p.codebook, isa::thread_x() / kWarpSize, team_of(p).range_warps);
  }

  WF_DEVICE static Ahead load(const SmallDecodingParams& p, StoredPlace origin) {
    return {{Scales::load(p, own_place(origin, 0)), Scales::load(p, own_place(origin, 1))}};
  }

  WF_DEVICE CodedStripDecoder(const SmallDecodingParams& p, int base, int strip)
      : p_(p),
        scales_(set_up(p, base)),
        column_(PairTable(base + p.shape.codes.tables, isa::fresh_lane()).column()),
        selector_(PairTable::selector(isa::fresh_lane() % 4)),
        codes_((16 * strip + isa::fresh_lane() / 4) * kBoxRowBytes +
               isa::fresh_lane() / 4 * kChunkBytes) {}

  WF_DEVICE void decode(StripFragments& frags, int stage, const Ahead& ahead) const {
    const Words<2> own[] = {scales_.split(ahead.rows[0]), scales_.split(ahead.rows[1])};
    const int quad = isa::fresh_lane() & -4;
    uint32_t scales[2];
    WF_UNROLL
    for (int chunk = 0; chunk < ChainedTile::kStageK / kChunkElements; ++chunk) {
      if (chunk % 2 == 0 || !Scales::chunks_pair_up(p_)) {
        WF_UNROLL
        for (int i = 0; i < 2; ++i) scales[i] = isa::shuffle(own[i][chunk % 2], quad + chunk / 2);
      }
      uint32_t codes[8];
      look_up_half_block<false>(codes, stage + (codes_ ^ chunk * kChunkBytes), 8 * kBoxRowBytes,
                                selector_, column_);
      WF_UNROLL
      for (int i = 0; i < 8; ++i)
        frags[2 * chunk + i / 4][i % 4] = isa::scale_pair<T>(codes[i], scales[i % 2]);
    }
  }

  // Of rows r and r + 8.
  [[nodiscard]] WF_DEVICE Vector<float, 2> gains() const {
    return {{scales_.gain(), scales_.gain()}};
  }

 private:
  WF_DEVICE static TableTeam team_of(const SmallDecodingParams& p) {
    const int warps = p.shape.codes.warps();
    return {warps, warps * kWarpSize};
  }

  WF_DEVICE static Scales set_up(const SmallDecodingParams& p, int base) {
    team_of(p).template fp16_range<T>(p, base).share(p.weight);
    return {p, base, team_of(p), isa::thread_x()};
  }

  WF_DEVICE static StoredPlace own_place(StoredPlace origin, int half) {
    const int lane = isa::fresh_lane();
    return {origin.row + 8 * half + lane / 4, origin.column + lane % 4 * kBoxColumns};
  }

  const SmallDecodingParams& p_;
  Scales scales_;
  uint32_t column_;
  uint32_t selector_;
  int codes_;
};

template <class T, PackedDecoding Decoding>
class PackedStripDecoder {
  using Decoder = PackedDecoder<T, Decoding, false>;
  static constexpr int kFields = Decoder::Pairs::kFields;
  static constexpr int kChunks = ChainedTile::kStageK / 32;

 public:
  struct Ahead {};

  WF_DEVICE static void prepare(const SmallDecodingParams& p, int /*base*/,
                                StoredPlace /*origin*/) {
    isa::prefetch_line(p.packed.largest(0));
  }
  WF_DEVICE static Ahead load(const SmallDecodingParams& /*p*/, StoredPlace /*origin*/) {
    return {};
  }

  WF_DEVICE PackedStripDecoder(const SmallDecodingParams& p, int /*base*/, int strip)
      : weight_(p.packed),
        range_{isa::load<float>(p.packed.largest(0))},
        cells_(strip * kChunks / kFields * packed::kCellBytes +
               swizzled_unit(isa::fresh_lane() % 8, isa::fresh_lane() / 8)),
        records_(p.shape.codes.code_bytes + strip * p.shape.codes.record_bytes),
        slot_(isa::fresh_lane() / 4 * 2) {
    if constexpr (Decoder::kScalesRows) {
      const int first = isa::workgroup_x() * p.shape.codes.team_warps;
      global_scales_ =
          isa::load<Vector<float, 2>>(global_scales_of(weight_, first + strip) + 4 * slot_);
    }
  }

  WF_DEVICE void decode(StripFragments& frags, int stage, const Ahead& /*ahead*/) const {
    const int group_shift = is_integer(Decoding.code)             ? weight_.format.group_shift
                            : Decoding.code == PackedCode::kMxfp4 ? 5
                                                                  : 4;
    Words<4> units[2];
    typename Decoder::Entry entry;
    WF_UNROLL
    for (int step = 0; step < 2 * kChunks; ++step) {
      const int field = step / 2 % kFields;
      if (step % (2 * kFields) == 0) {
        const int address = stage + cells_ + step / 2 / kFields * packed::kCellBytes;
        units[0] = isa::load_matrices(address);
        units[1] = isa::load_matrices(address ^ swizzled_unit(8, 0));
      }
      const bool may_start_group = step % 2 == 0 || Decoding.code == PackedCode::kNvfp4;
      if (step % 8 == 0 || (may_start_group && (16 * step & ((1 << group_shift) - 1)) == 0)) {
        entry = entry_in_record<T, Decoding, false, 2>(
            weight_.format, stage + records_ + (16 * step >> group_shift) * weight_.record_bytes,
            slot_, Decoder::factor(range_));
      }
      Decoder::decode_step(frags[step], units, step % 2, field, Decoder::operands_of(entry, field));
    }
  }

  // Of rows r and r + 8.
  [[nodiscard]] WF_DEVICE Vector<float, 2> gains() const {
    const float gain = Decoder::gain(range_);
    return {{gain * global_scales_[0], gain * global_scales_[1]}};
  }

 private:
  const PackedWeight& weight_;
  ScaleRange range_;
  int cells_;
  int records_;
  int slot_;
  Vector<float, 2> global_scales_ = {{1.0F, 1.0F}};
};

}  // namespace wavefit
