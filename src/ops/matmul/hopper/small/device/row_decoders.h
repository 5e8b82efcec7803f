// One thread's part in decoding a stage: 64 neighbours in a stored row of the weight, which make
// one row of a box. The arithmetic is that of the persistent kernel's loaders, bit for bit.
//
// A decoder loads what it needs from global memory a stage ahead (`Ahead`). It then takes the codes
// and their scales from shared memory (`Taken`), and gives eight vectors to `store`.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/matmul/hopper/device/packed_decoder.h"
#include "ops/matmul/hopper/small/params.h"

namespace wavefit {

inline constexpr int kBoxColumns = kBoxRowBytes / 2;

// A stored row and column of the weight.
struct StoredPlace {
  int row;
  int column;
};

// For NF4 and FP4.
template <class T, bool MnMajor>
class CodedRowDecoder {
 public:
  static constexpr int kChunks = kBoxColumns / kChunkElements;
  static constexpr int kTeam = 1;  // the named barrier at which the tables are ready

  struct Ahead {
    GroupScales::Stored scales[kChunks][1];
    int chunks;  // that exist
  };

  struct Taken {
    Words<4> codes[kChunks];
    uint32_t scales[kChunks];
  };

  WF_DEVICE static int table_users(const SmallShape& shape) {
    return (4 * shape.warpgroups + shape.codes.teams * shape.codes.team_warps) * kWarpSize;
  }

  // `own` is this thread's place in a stage.
  WF_DEVICE CodedRowDecoder(const SmallDecodingParams& p, int base, StoredPlace own, int thread)
      : p_(p),
        scales_(p.weight, base + p.shape.codes.tables + PairTables::kScaleTable, thread),
        column_(PairTable(base + p.shape.codes.tables, isa::fresh_lane()).column()) {
    const int row_bytes = p.shape.mma_a.boxes * kBoxColumns / 2;
    const int offset = own.row * row_bytes + own.column / 2;
    codes_ = offset ^ (offset >> 3 & (row_bytes - 16) & 0x70);
    isa::team_barrier(kTeam, table_users(p.shape));
  }

  WF_DEVICE static Ahead load(const SmallDecodingParams& p, StoredPlace place) {
    const int rows = MnMajor ? p.matmul.k : p.matmul.m;
    const unsigned length = MnMajor ? p.matmul.m : p.matmul.k;
    Ahead ahead;
    ahead.chunks = place.row < rows ? (static_cast<int>(length) - place.column) >> kChunkShift : 0;
    const uint32_t first =
        ahead.chunks > 0 ? place.row * (length >> kChunkShift) + (place.column >> kChunkShift) : 0;
    GroupScales::load(ahead.scales[0], p.weight, [&](int) { return first; });
    ahead.scales[1][0] = {};
    if (!chunks_pair_up(p))
      GroupScales::load(ahead.scales[1], p.weight,
                        [&](int) { return first + (ahead.chunks > 1 ? 1 : 0); });
    return ahead;
  }

  // Scales past K are zero, because zero bytes do not decode to zeros.
  [[nodiscard]] WF_DEVICE Taken take(int stage, int /*first_column*/, const Ahead& ahead) const {
    Taken taken;
    WF_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      taken.codes[i] = isa::load_shared<Words<4>>(stage + (codes_ ^ 16 * i));
      if (i > 0 && chunks_pair_up(p_)) {
        taken.scales[i] = taken.scales[0];
        break;
      }
      float scale[1];
      scales_(scale, ahead.scales[i]);
      taken.scales[i] = isa::split_in_two<T>(i < ahead.chunks ? scale[0] * p_.scale_factor : 0.0F);
    }
    return taken;
  }

  template <class Store>
  WF_DEVICE void decode(const Taken& taken, const Store& store) const {
    WF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Words<4> vectors[4];
      WF_UNROLL
      for (int i = 0; i < 16; ++i) {
        vectors[i / 4][i % 4] =
            PairTable::look_up(taken.codes[chunk][i / 4], PairTable::selector(i % 4), column_);
      }
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        WF_UNROLL
        for (uint32_t& pair : vectors[i].items)
          pair = isa::scale_pair<T>(pair, taken.scales[chunk]);
        store(4 * chunk + i, vectors[i]);
      }
    }
  }

  [[nodiscard]] WF_DEVICE float gain() const { return 1.0F; }

 private:
  // Whether the second chunk has the scale of the first.
  WF_DEVICE static bool chunks_pair_up(const SmallDecodingParams& p) {
    return p.weight.block_shift > kChunkShift &&
           ((MnMajor ? p.matmul.m : p.matmul.k) & kChunkElements) == 0;
  }

  const SmallDecodingParams& p_;
  GroupScales scales_;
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
          entry_at(stage + records_ + group * weight_.record_bytes, factor), i / kFieldGroups);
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
  // With this row in both halves.
  [[nodiscard]] WF_DEVICE typename Decoder::Entry entry_at(int record, float factor) const {
    float scale;
    uint32_t zeros = Decoder::Pairs::kDefaultZeros;
    if constexpr (is_integer(kCode)) {
      const PackedFormat& format = weight_.format;
      const int own = record + 2 * slot_;
      uint32_t lows = 0;
      if (Decoding.splits_scales && format.scale_type == ScaleType::kFp32)
        lows = isa::load_shared<uint16_t>(own + 2 * packed::kStripRows);
      scale = scales_in(isa::load_shared<uint16_t>(own), lows, format.scale_type)[0];
      if (Decoding.subtracts && format.has_zeros)
        zeros = isa::load_shared<uint8_t>(record + format.zeros_in_record() + slot_) * 0x10001U;
    } else {
      scale = Decoder::scale_of(isa::load_shared<uint8_t>(record + slot_));
    }
    return Decoder::entry_of(scale * factor, scale * factor, zeros);
  }

  const PackedWeight& weight_;
  ScaleRange range_;
  int column_;
  int slot_;
  int cells_;
  int records_;
};

}  // namespace wavefit
