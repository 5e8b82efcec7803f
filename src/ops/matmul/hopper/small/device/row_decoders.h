// One thread's part in decoding a stage: 64 neighbours in a stored row of the weight, which make
// one row of a box.
//
// A decoder loads what it needs from global memory a stage ahead (`Ahead`). It then takes the codes
// and their scales from shared memory (`Taken`), and gives eight vectors to `store`.
#pragma once

#include "ops/matmul/hopper/small/device/weight_scales.h"

namespace wavefit {

// The consumers fill the table, since they have nothing else to do yet.
WF_DEVICE TableTeam table_team(const SmallShape& shape) {
  return {4 * shape.warpgroups, (4 * shape.warpgroups + shape.codes.warps()) * kWarpSize};
}

// For NF4 and FP4.
template <class T, bool MnMajor>
class CodedRowDecoder {
  using Scales = CodedScales<T, MnMajor>;

 public:
  using Ahead = typename Scales::Loaded;

  struct Taken {
    Words<4> codes[Scales::kChunks];
    Words<Scales::kChunks> scales;
  };

  WF_DEVICE static Ahead load(const SmallDecodingParams& p, StoredPlace place) {
    return Scales::load(p, place);
  }

  // `own` is this thread's place in a stage.
  WF_DEVICE CodedRowDecoder(const SmallDecodingParams& p, int base, StoredPlace own, int thread)
      : scales_(p, base, table_team(p.shape), thread),
        column_(PairTable(base + p.shape.codes.tables, isa::fresh_lane()).column()) {
    const int row_bytes = p.shape.mma_a.boxes * kBoxColumns / 2;
    const int offset = own.row * row_bytes + own.column / 2;
    codes_ = offset ^ (offset >> 3 & (row_bytes - 16) & 0x70);
  }

  [[nodiscard]] WF_DEVICE Taken take(int stage, int /*first_column*/, const Ahead& ahead) const {
    return {{isa::load_shared<Words<4>>(stage + codes_),
             isa::load_shared<Words<4>>(stage + (codes_ ^ 16))},
            scales_.split(ahead)};
  }

  // All the lookups come first, since a store would hold up those after it.
  template <class Store>
  WF_DEVICE void decode(const Taken& taken, const Store& store) const {
    Words<4> vectors[8];
    WF_UNROLL
    for (int i = 0; i < 32; ++i)
      vectors[i / 4][i % 4] =
          PairTable::look_up(taken.codes[i / 16][i / 4 % 4], PairTable::selector(i % 4), column_);
    WF_UNROLL
    for (int i = 0; i < 8; ++i) {
      WF_UNROLL
      for (uint32_t& pair : vectors[i].items) pair = isa::scale_pair<T>(pair, taken.scales[i / 4]);
      store(i, vectors[i]);
    }
  }

  [[nodiscard]] WF_DEVICE float gain() const { return scales_.gain(); }

 private:
  Scales scales_;
  uint32_t column_;
  int codes_;
};

template <class T, bool MnMajor, PackedDecoding Decoding>
class PackedRowDecoder {
  using Decoder = PackedDecoder<T, Decoding, MnMajor>;
  static constexpr PackedCode kCode = Decoding.code;
  static constexpr bool kHasGlobalScale = kCode == PackedCode::kNvfp4 && MnMajor;
  static constexpr int kFieldGroups = kCode == PackedCode::kNvfp4 ? 2 : 1;

 public:
  struct Ahead {
    float global_scale;
  };

  // The 64 columns are two fields of four units.
  struct Taken {
    Words<4> units[4];
    typename Decoder::Operands operands[2][kFieldGroups];
  };

  WF_DEVICE PackedRowDecoder(const SmallDecodingParams& p, int /*base*/, StoredPlace own,
                             int /*thread*/)
      : weight_(p.packed),
        range_{isa::load<float>(p.packed.largest(0))},
        column_(own.column),
        slot_(static_cast<int>(packed::slot_of(own.row))) {
    const CodeStages& codes = p.shape.codes;
    const unsigned strip = static_cast<unsigned>(own.row) / packed::kStripRows;
    const int strip_cells = ceil_div<unsigned>(p.shape.mma_a.boxes * Decoder::Pairs::kBits, 8);
    const unsigned cell =
        strip * strip_cells + packed::place_of(own.column, Decoder::Pairs::kBits).cell;
    cells_ = static_cast<int>(cell * packed::kCellBytes) +
             swizzled_unit(static_cast<unsigned>(own.row) % packed::kStripRows, 0);
    records_ = codes.code_bytes + static_cast<int>(strip) * codes.record_bytes;
  }

  WF_DEVICE static Ahead load(const SmallDecodingParams& p, StoredPlace place) {
    if constexpr (!kHasGlobalScale) return {1.0F};
    return {isa::load<float>(global_scales_of(p.packed, place.row >> 4) +
                             4 * packed::slot_of(place.row))};
  }

  [[nodiscard]] WF_DEVICE Taken take(int stage, int first_column, const Ahead& ahead) const {
    // A stage of 64 columns has the cells and the records of 128.
    const int column = column_ + (first_column & kBoxColumns);
    const unsigned shift = packed::place_of(column, Decoder::Pairs::kBits).shift;
    const float factor = ahead.global_scale * Decoder::factor(range_);
    Taken taken;
    WF_UNROLL
    for (int unit = 0; unit < 4; ++unit) {
      taken.units[unit] = isa::load_shared<Words<4>>(stage + (cells_ ^ 16 * unit));
      WF_UNROLL
      for (uint32_t& word : taken.units[unit].items)
        word >>= Decoder::Pairs::kBits == 4 ? shift : 0;
    }
    WF_UNROLL
    for (int i = 0; i < 2 * kFieldGroups; ++i) {
      const int group = (column + i * 32 / kFieldGroups) >> weight_.format.group_shift;
      taken.operands[i / kFieldGroups][i % kFieldGroups] = Decoder::operands_of(
          entry_in_record<T, Decoding, MnMajor, 1>(
              weight_.format, stage + records_ + group * weight_.record_bytes, slot_, factor),
          i / kFieldGroups);
    }
    return taken;
  }

  template <class Store>
  WF_DEVICE void decode(const Taken& taken, const Store& store) const {
    WF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int unit = i / 2;
      const int field = i % 2;
      Words<4> vector;
      WF_UNROLL
      for (int j = 0; j < 4; ++j) {
        vector[j] = Decoder::decode(taken.units[unit][j], field,
                                    taken.operands[field][unit * kFieldGroups / 4],
                                    [](uint32_t pair) { return pair; });
      }
      store(4 * field + unit, vector);
    }
  }

  [[nodiscard]] WF_DEVICE float gain() const { return Decoder::gain(range_); }

 private:
  const PackedWeight& weight_;
  ScaleRange range_;
  int column_;
  int slot_;
  int cells_;
  int records_;
};

}  // namespace wavefit
