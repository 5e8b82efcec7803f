// Turns a lane's codes into fragments of 16-bit values. AMD has no arithmetic on pairs of bf16, so
// these use only masks and tables, and leave scales and zero points to the fp32 sums.
//
// A decoder names its `Codes` and `Scales`. The MMAs of kGroupChunks chunks share a scale, or none
// do if that is 0. A chunk takes kPlanes MMAs, and row_factor() multiplies the final sums.
#pragma once

#include "ops/matmul/packed/device/wave_scales.h"

namespace wavefit::streamed {

// The two 16-bit values of each byte, high nibble first, with a copy for each bank. It starts
// shared memory, so with 64 banks a code is simply the second byte of an address.
template <class T, Target F>
class ByteTable {
 public:
  // The whole workgroup calls this, and passes a barrier before it looks anything up.
  WF_DEVICE ByteTable(const Codebook& codebook, Lane<F> lane)
      : column_(isa::shared_base() + lane.index % F.banks * 4) {
    const float value = codebook.values[lane.row()];
    WF_NO_UNROLL
    for (int i = isa::thread_index(); i < 256 * F.banks / 4; i += isa::thread_count()) {
      const unsigned byte = static_cast<unsigned>(i) / (kRowBytes / 16);
      const uint32_t pair =
          isa::round_pair<T>(isa::shuffle(value, byte / 16), isa::shuffle(value, byte % 16));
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

// MXFP4 and NVFP4. An MMA spans two groups of NVFP4, so its scales multiply the values, exactly.
template <class T, Target F, PackedCode Code>
class E2m1Decoder {
  static constexpr bool kIsNvfp4 = Code == PackedCode::kNvfp4;

 public:
  using Codes = UnitLoader<F, 4>;
  using Scales = WaveScales<F, RecordScale<Code>, kIsNvfp4 ? 2 * kChunks : kChunks>;
  static constexpr int kGroupChunks = kIsNvfp4 ? 0 : 1;
  static constexpr int kPlanes = 1;
  static constexpr bool kHasOffset = false;

  WF_DEVICE E2m1Decoder(const PackedParams& p, Lane<F> lane)
      : table_(p.codebook, lane), part_(lane.part()) {}

  [[nodiscard]] WF_DEVICE auto fragment(const Codes::Stored& codes, const Scales::Decoded& scales,
                                        int s, int chunk, int /*plane*/) const {
    typename Lane<F>::Fragment pairs;
    WF_UNROLL
    for (int octet = 0; octet < Codes::kOctets; ++octet) {
      const Words<4>& unit = codes.units[s][0][octet];
      float scale = 1.0F;
      if constexpr (kIsNvfp4)
        scale = scales.factor(s, 2 * chunk, (part_ * Codes::kOctets + octet) / 2);
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t bytes = paired(unit[i / 2 * 2], unit[i / 2 * 2 + 1], chunk % 2);
        const uint32_t pair = table_.look_up(bytes, i % 2 * 2 + chunk / 2);
        pairs[4 * octet + i] = kIsNvfp4 ? times(pair, scale) : pair;
      }
    }
    return pairs;
  }

  WF_DEVICE static float row_factor(const PackedWork& work, int s, unsigned row) {
    if (!kIsNvfp4 || work.end_block == 0) return 1.0F;
    return isa::load<float>(work.strip(s) +
                            (work.weights[0]->global_scales + 4 * packed::slot_of(row)));
  }

 private:
  // Makes bytes of neighbours along K: fields `odd` and `odd` + 2 of one word, then of the other.
  WF_DEVICE static uint32_t paired(uint32_t one, uint32_t other, int odd) {
    const uint32_t firsts = isa::permute_bytes(one, other, 0x5410);
    const uint32_t seconds = isa::permute_bytes(one, other, 0x7632);
    return isa::select_bits(0xF0F0F0F0U, firsts << (4 - 4 * odd), seconds >> 4 * odd);
  }

  WF_DEVICE static uint32_t times(uint32_t pair, float scale) {
    if constexpr (std::is_same_v<T, Fp16>) {
      return isa::multiply_pairs<T>(pair, isa::round_pair<T>(scale, scale));
    } else {
      return isa::permute_bytes(bit_cast<uint32_t>(bit_cast<float>(pair << 16) * scale),
                                bit_cast<uint32_t>(bit_cast<float>(pair & 0xFFFF0000U) * scale),
                                0x7632);
    }
  }

  ByteTable<T, F> table_;
  unsigned part_;
};

// A nibble goes to the top of the mantissa of 1 or, if it is the low one of a byte, of 1/16. So a
// code q counts as offset(0) + q / 2^bits, and the loop takes offset(zero) times the activations'
// sum away.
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

  WF_DEVICE static float offset(float zero) {
    return isa::fma(zero, 1.0F / (1 << kBits), kPlanes == 1 ? 1.0F : 17.0F / 16);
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
