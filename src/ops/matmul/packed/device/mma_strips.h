// Multiplies two strips of a packed weight on mma.sync, a K block at a time from shared memory. The
// weight takes the 16-row side.
//
// Each of a row's four lanes loads a whole unit, and so has eight neighbours along K where the
// instruction expects another order. That is harmless, because it loads the activations likewise.
//
// No weight is rounded. An integer's scale multiplies its group's fp32 accumulators, and the
// product of E2M1 and its scale is exact in 16 bits.
#pragma once

#include "ops/common/device/packed_pairs.h"
#include "ops/matmul/packed/config.h"

namespace wavefit {

template <class T, PackedCode Code, int Tokens>
class MmaStrips {
 public:
  static constexpr int kTokenTiles = Tokens / 8;
  static constexpr int kChunks = packed::kBlockK / 32;  // each is one field of four units
  static constexpr int kCells = kChunks / PackedPairs<T, Code>::kFields;
  using StripAccumulators = Vector<float, 4>[kTokenTiles];

  // Of what this lane reads in a stage. A pitch leads from the first strip to the second.
  struct Offsets {
    int cells;
    int cell_pitch;
    int records;
    int record_pitch;
    int tokens[kTokenTiles];
  };

  // Of `weight`, only the format counts.
  WF_DEVICE MmaStrips(const PackedWeight& weight, unsigned lane) : weight_(weight), lane_(lane) {}

  // `strip` is among those of all batches.
  WF_DEVICE void load_factors(int s, const PackedWeight& weight, int batch, int strip) {
    if constexpr (!is_integer(Code)) ranges_[s] = {isa::load<float>(weight.largest(batch))};
    if constexpr (Code == PackedCode::kNvfp4) {
      global_scales_[s] = isa::load<Vector<float, 2>>(weight.strip(strip) +
                                                      (weight_.global_scales + lane_ / 4 * 8));
    }
  }

  // In a K block.
  [[nodiscard]] WF_DEVICE bool has_one_group() const {
    return is_integer(Code) && weight_.format.group_shift == packed::kBlockShift;
  }

  // Of a lane's scales in a record. Two lanes of a row hold one group of NVFP4, and two the next.
  [[nodiscard]] WF_DEVICE int offset_in_record() const {
    if constexpr (is_integer(Code)) return lane_ / 4 * 4;
    return lane_ / 4 * 2 + (Code == PackedCode::kNvfp4 ? lane_ / 2 % 2 * 16 : 0);
  }

  // `Groups` is how many records a lane needs for a K block. `release` is called once the stage has
  // been read. With `ReadsWhole` that is before it is multiplied, which takes more registers.
  template <int Groups, bool ReadsWhole, class Release>
  WF_DEVICE void add_block(int stage, const Offsets& offsets, const Release& release) {
    const auto record_of = [&](int s, int group) {
      return read_record(stage + offsets.records + s * offsets.record_pitch, group);
    };
    Words<4> units[kStrips][kCells][2];
    Record records[kStrips][Groups];
    Words<4> b[kChunks][kTokenTiles];
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      WF_UNROLL
      for (int group = 0; group < Groups && (ReadsWhole || Groups == 1); ++group)
        records[s][group] = record_of(s, group);
      WF_UNROLL
      for (int i = 0; i < 2 * kCells; ++i) {
        units[s][i / 2][i % 2] = isa::load_shared<Words<4>>(
            stage + offsets.cells + s * offsets.cell_pitch + i * packed::kCellBytes / 2);
      }
    }
    const auto read_tokens = [&](int chunk) {
      WF_UNROLL
      for (int t = 0; t < kTokenTiles; ++t) {
        b[chunk][t] = isa::load_shared<Words<4>>(stage + (offsets.tokens[t] ^ chunk % 2 * 64) +
                                                 chunk / 2 * 128);
      }
    };
    WF_UNROLL
    for (int chunk = 0; chunk < kChunks && ReadsWhole; ++chunk) read_tokens(chunk);
    if (ReadsWhole) release();

    StripAccumulators unscaled[kStrips] = {};
    WF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!ReadsWhole) read_tokens(chunk);
      WF_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        const Record record =
            ReadsWhole || Groups == 1 ? records[s][chunk % Groups] : record_of(s, chunk);
        multiply(is_integer(Code) ? unscaled[s] : acc_[s], units[s][chunk / Pairs::kFields],
                 chunk % Pairs::kFields, operand_of(record, s, chunk % Pairs::kFields), b[chunk]);
        if (is_integer(Code) && (Groups > 1 || chunk == kChunks - 1))
          add_scaled(acc_[s], unscaled[s], record);
      }
    }
    if (!ReadsWhole) release();
  }

  // A result is an accumulator times its row's factor.
  [[nodiscard]] WF_DEVICE const StripAccumulators& accumulators(int s) const { return acc_[s]; }

  // Of rows r and r + 8.
  [[nodiscard]] WF_DEVICE Vector<float, 2> row_factors(int s) const {
    if (is_integer(Code)) return {{Pairs::kCentredDivisor, Pairs::kCentredDivisor}};
    if (Code == PackedCode::kMxfp4) return {{ranges_[s].up(), ranges_[s].up()}};
    const float factor = ranges_[s].checked(power_of_two(Pairs::kDeficit - Pairs::kNvfp4Headroom));
    return {{global_scales_[s][0] * factor, global_scales_[s][1] * factor}};
  }

 private:
  using Pairs = PackedPairs<T, Code>;
  static constexpr int kStrips = StripTile::kStrips;

  // Of rows r and r + 8, as they lie in a record.
  struct Record {
    uint32_t scales;
    uint32_t lows;
    uint32_t zeros;
  };

  // `own` is at this lane's scales in the K block's first record.
  [[nodiscard]] WF_DEVICE Record read_record(int own, int chunk) const {
    if constexpr (!is_integer(Code)) {
      return {isa::load_shared<uint16_t>(own + (Code == PackedCode::kNvfp4 ? 32 : 16) * chunk), 0,
              0};
    } else {
      const PackedFormat& format = weight_.format;
      own += (32 * chunk >> format.group_shift) * weight_.record_bytes;
      Record record = {isa::load_shared<uint32_t>(own), 0, (Pairs::kDefaultZeros & 0xFF) * 0x101};
      if (format.scale_type == ScaleType::kFp32)
        record.lows = isa::load_shared<uint32_t>(own + 2 * packed::kStripRows);
      if (format.has_zeros)
        record.zeros = isa::load_shared<uint16_t>(own + format.zeros_in_record() - lane_ / 4 * 2);
      return record;
    }
  }

  // What a pair's code is combined with: its zero points, or the scales of E2M1.
  [[nodiscard]] WF_DEVICE uint32_t operand_of(const Record& record, int s, int field) const {
    if constexpr (is_integer(Code)) return Pairs::zeros(widen_bytes(record.zeros, 0, 1), field);
    const uint32_t halves = widen_bytes(record.scales, 0, 1);
    if constexpr (Code == PackedCode::kNvfp4 && Pairs::kIsBf16) {
      // These bits are worth 2^-120 of the scale, and 2^238 is beyond bf16.
      return isa::multiply_pairs<T>(isa::multiply_pairs<T>(halves << 4, 0x7F007F00U), 0x77007700U);
    } else if constexpr (Code == PackedCode::kNvfp4) {
      return isa::multiply_pairs<T>(halves << 7, 0x78007800U);  // 2^-8 of the scale, times 2^15
    } else if constexpr (Pairs::kIsBf16) {
      return (halves + (Pairs::kDeficit - ranges_[s].exponent()) * 0x10001U) << 7;
    } else {
      const float factor = ranges_[s].down() * power_of_two(Pairs::kDeficit);
      return isa::round_pair<T>(bit_cast<float>(halves << 23) * factor,
                                bit_cast<float>(halves >> 16 << 23) * factor);
    }
  }

  WF_DEVICE static void multiply(Vector<float, 4> (&sums)[kTokenTiles], const Words<4> (&units)[2],
                                 int field, uint32_t operand, const Words<4> (&b)[kTokenTiles]) {
    WF_UNROLL
    for (int step = 0; step < 2; ++step) {
      Words<4> a;
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t own = isa::repeat_half(operand, i % 2);
        const uint32_t word = units[i % 2][2 * step + i / 2];
        a[i] = is_integer(Code) ? Pairs::centred(word, field, own)
                                : isa::multiply_pairs<T>(Pairs::raw(word, field), own);
      }
      WF_UNROLL
      for (int t = 0; t < kTokenTiles; ++t)
        isa::mma_16x8x16<T>(sums[t], a, b[t][2 * step], b[t][2 * step + 1]);
    }
  }

  // A lane's four accumulators are two tokens of row r, then the same two of row r + 8.
  WF_DEVICE void add_scaled(Vector<float, 4> (&acc)[kTokenTiles],
                            Vector<float, 4> (&unscaled)[kTokenTiles], const Record& record) const {
    const Vector<float, 2> scales =
        scales_in(record.scales, record.lows, weight_.format.scale_type);
    WF_UNROLL
    for (int t = 0; t < kTokenTiles; ++t) {
      WF_UNROLL
      for (int i = 0; i < 4; ++i) acc[t][i] = isa::fma(unscaled[t][i], scales[i / 2], acc[t][i]);
      unscaled[t] = {};
    }
  }

  const PackedWeight& weight_;
  unsigned lane_;
  ScaleRange ranges_[kStrips] = {};
  Vector<float, 2> global_scales_[kStrips] = {};
  StripAccumulators acc_[kStrips] = {};
};

}  // namespace wavefit
