// Turns a lane's codes into fragments of 16-bit values. AMD has no arithmetic on pairs of bf16, so
// these use only masks and tables, and leave scales and zero points to the fp32 sums.
//
// A decoder names its `Codes` and `Scales`. The MMAs of kGroupChunks chunks share a scale, or none
// do if that is 0. A chunk takes kPlanes MMAs, and row_factor() multiplies the final sums.
#pragma once

#include "isa/fp4.h"
#include "ops/matmul/packed/device/wave_scales.h"

namespace wavefit::streamed {

// The two 16-bit values of each byte, high nibble first, with a copy for each bank. It starts
// shared memory, so with 64 banks a code is simply the second byte of an address.
//
// With `AsFloats` an entry is the low nibble's value as a float, and its last ten bits are the top
// of the other's. That is all the bits that an E2M1 value has.
template <class T, Target F, bool AsFloats = false>
class ByteTable {
 public:
  // The whole workgroup calls this, and passes a barrier before it looks anything up.
  WF_DEVICE ByteTable(const Codebook& codebook, Lane<F> lane)
      : column_(isa::shared_base() + lane.index % F.banks * 4) {
    const float value = codebook.values[lane.row()];
    WF_NO_UNROLL
    for (int i = isa::thread_index(); i < 256 * F.banks / 4; i += isa::thread_count()) {
      const unsigned byte = static_cast<unsigned>(i) / (kRowBytes / 16);
      uint32_t pair =
          isa::round_pair<T>(isa::shuffle(value, byte / 16), isa::shuffle(value, byte % 16));
      if (AsFloats) pair = (pair & 0xFFFF0000U) | (pair & 0xFFFFU) >> 6;
      isa::store_shared(isa::shared_base() + 16 * i, Words<4>{{pair, pair, pair, pair}});
    }
  }

  [[nodiscard]] WF_DEVICE uint32_t look_up(uint32_t word, unsigned byte) const {
    const uint32_t address = kRowBytes == 256
                                 ? isa::permute_bytes(column_, word, 0x3240 + 16 * byte)
                                 : isa::dot4(word, kRowBytes % 256 << 8 * byte, column_);
    return isa::load_shared<uint32_t>(static_cast<int>(address));
  }

 private:
  static constexpr unsigned kRowBytes = 4 * F.banks;

  uint32_t column_;
};

// NF4 and FP4.
template <class T, Target F, bool Nested>
class CodebookDecoder {
 public:
  using Codes = ByteLoader<F>;
  using Scales = WaveScales<F, BlockScale<F, Nested>, Codes::kRuns>;
  static constexpr int kGroupChunks = kChunks / Codes::kRuns;
  static constexpr int kPlanes = 1;
  static constexpr bool kHasOffset = false;

  WF_DEVICE CodebookDecoder(const PackedParams& p, Lane<F> lane) : table_(p.codebook, lane) {}

  [[nodiscard]] WF_DEVICE auto fragment(const Codes::Stored& codes,
                                        const Scales::Decoded& /*scales*/, int s, int chunk,
                                        int /*plane*/) const {
    typename Lane<F>::Fragment pairs;
    WF_UNROLL
    for (int i = 0; i < 4 * Codes::kOctets; ++i)
      pairs[i] = table_.look_up(codes.octet(s, chunk, i / 4), i % 4);
    return pairs;
  }

  WF_DEVICE static float row_factor(const PackedWork& /*work*/, int /*s*/, unsigned /*row*/) {
    return 1.0F;
  }

 private:
  ByteTable<T, F> table_;
};

// Pair `i` of an octet of a packed E2M1 weight. It first makes bytes of neighbours along K.
template <class Table>
WF_DEVICE uint32_t look_up_neighbours(const Table& table, const Words<4>& unit, int chunk, int i) {
  const uint32_t firsts = isa::permute_bytes(unit[i / 2 * 2], unit[i / 2 * 2 + 1], 0x5410);
  const uint32_t seconds = isa::permute_bytes(unit[i / 2 * 2], unit[i / 2 * 2 + 1], 0x7632);
  const int shift = chunk % 2 * 4;
  const uint32_t bytes = isa::select_bits(0xF0F0F0F0U, firsts << (4 - shift), seconds >> shift);
  return table.look_up(bytes, i % 2 * 2 + chunk / 2);
}

template <class T, Target F>
class Mxfp4Decoder {
 public:
  using Codes = UnitLoader<F, 4>;
  using Scales = WaveScales<F, RecordScale<PackedCode::kMxfp4>, kChunks>;
  static constexpr int kGroupChunks = 1;
  static constexpr int kPlanes = 1;
  static constexpr bool kHasOffset = false;

  WF_DEVICE Mxfp4Decoder(const PackedParams& p, Lane<F> lane) : table_(p.codebook, lane) {}

  [[nodiscard]] WF_DEVICE auto fragment(const Codes::Stored& codes,
                                        const Scales::Decoded& /*scales*/, int s, int chunk,
                                        int /*plane*/) const {
    typename Lane<F>::Fragment pairs;
    WF_UNROLL
    for (int i = 0; i < 4 * Codes::kOctets; ++i)
      pairs[i] = look_up_neighbours(table_, codes.units[s][0][i / 4], chunk, i % 4);
    return pairs;
  }

  WF_DEVICE static float row_factor(const PackedWork& /*work*/, int /*s*/, unsigned /*row*/) {
    return 1.0F;
  }

 private:
  ByteTable<T, F> table_;
};

// An MMA spans two groups, so the scales multiply the values. The products are exact in 16 bits.
template <class T, Target F>
class Nvfp4Decoder {
  static constexpr bool kInFloats = std::is_same_v<T, Bf16>;

 public:
  using Codes = UnitLoader<F, 4>;
  using Scales = WaveScales<F, E4m3Scale<kInFloats>, 2 * kChunks>;
  static constexpr int kGroupChunks = 0;
  static constexpr int kPlanes = 1;
  static constexpr bool kHasOffset = false;

  WF_DEVICE Nvfp4Decoder(const PackedParams& p, Lane<F> lane)
      : table_(p.codebook, lane), part_(lane.part()) {}

  [[nodiscard]] WF_DEVICE auto fragment(const Codes::Stored& codes, const Scales::Decoded& scales,
                                        int s, int chunk, int /*plane*/) const {
    typename Lane<F>::Fragment pairs;
    WF_UNROLL
    for (int octet = 0; octet < Codes::kOctets; ++octet) {
      const Words<4>& unit = codes.units[s][0][octet];
      const float scale = scales.factor(s, 2 * chunk, (part_ * Codes::kOctets + octet) / 2);
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (kInFloats) {
          pairs[4 * octet + i] = in_floats(unit[i], chunk, scale);
        } else {
          pairs[4 * octet + i] = isa::multiply_pairs<T>(look_up_neighbours(table_, unit, chunk, i),
                                                        bit_cast<uint32_t>(scale));
        }
      }
    }
    return pairs;
  }

  WF_DEVICE static float row_factor(const PackedWork& work, int s, unsigned row) {
    if (work.end_block == 0) return 1.0F;
    return E4m3Scale<kInFloats>::kDivisor *
           isa::load<float>(work.strip(s) +
                            (work.weights[0]->global_scales + 4 * packed::slot_of(row)));
  }

 private:
  // Of one of a word's two elements. Two chunks share each conversion or lookup.
  [[nodiscard]] WF_DEVICE float value(uint32_t word, int element, int chunk) const {
    const int byte = 2 * element + chunk / 2;
    if constexpr (isa::converts_fp4(F)) return isa::fp4_to_floats(word, byte)[chunk % 2];
    return bit_cast<float>(table_.look_up(word, byte) << chunk % 2 * 22);
  }

  // Dropping the products' low halves drops what the table's other value added.
  [[nodiscard]] WF_DEVICE uint32_t in_floats(uint32_t word, int chunk, float scale) const {
    return isa::permute_bytes(bit_cast<uint32_t>(value(word, 0, chunk) * scale),
                              bit_cast<uint32_t>(value(word, 1, chunk) * scale), 0x7632);
  }

  ByteTable<T, F, kInFloats> table_;
  unsigned part_;
};

// A nibble goes to the top of the mantissa of 1 or, if it is the low one of a byte, of 1/16. So a
// code q counts as a constant plus q / 2^bits, and the loop takes away the activations' sum times
// what the zero point counts as.
template <class T, Target F, PackedCode Code, int Groups>
class IntegerDecoder {
  static constexpr int kBits = bits_of(Code);

 public:
  using Codes = UnitLoader<F, kBits>;
  using Scales = WaveScales<F, RecordScale<Code>, Groups>;
  static constexpr int kGroupChunks = kChunks / Groups;
  static constexpr int kPlanes = kBits / 4;
  static constexpr bool kHasOffset = true;

  // An instruction takes only one constant, so these wait in registers.
  WF_DEVICE IntegerDecoder(const PackedParams& /*p*/, Lane<F> /*lane*/) {
    WF_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane)
      exponents_[plane] = isa::opaque((kBias - 4 * plane) * 0x10001U << kMantissaBits);
  }

  [[nodiscard]] WF_DEVICE auto fragment(const Codes::Stored& codes,
                                        const Scales::Decoded& /*scales*/, int s, int chunk,
                                        int plane) const {
    constexpr int kTop = kMantissaBits - 4;
    const packed::Place place = packed::place_of(chunk * kChunkElements, kBits);
    const int from = static_cast<int>(place.shift) + kBits - 4 - 4 * plane;
    typename Lane<F>::Fragment pairs;
    WF_UNROLL
    for (int i = 0; i < 4 * Codes::kOctets; ++i) {
      const uint32_t word = codes.units[s][place.cell][i / 4][i % 4];
      const uint32_t moved = from > kTop ? word >> (from - kTop) : word << (kTop - from);
      pairs[i] = isa::select_bits(0x000F000FU << kTop, moved, exponents_[plane]);
    }
    return pairs;
  }

  [[nodiscard]] WF_DEVICE auto ones() const {
    typename Lane<F>::Fragment pairs;
    WF_UNROLL
    for (uint32_t& pair : pairs.items) pair = exponents_[0];
    return pairs;
  }

  WF_DEVICE static float row_factor(const PackedWork& /*work*/, int /*s*/, unsigned /*row*/) {
    return 1 << kBits;
  }

 private:
  static constexpr int kMantissaBits = std::is_same_v<T, Bf16> ? 7 : 10;
  static constexpr uint32_t kBias = std::is_same_v<T, Bf16> ? 127 : 15;

  uint32_t exponents_[kPlanes];
};

}  // namespace wavefit::streamed
