// Turns a packed weight's words into pairs of 16-bit values for the tensor cores, with no table.
#pragma once

#include "formats/packed.h"
#include "isa/isa.h"

namespace wavefit {

template <class T, PackedCode Code>
struct PackedPairs {
  static constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;
  static constexpr int kBits = bits_of(Code);
  static constexpr int kFields = 16 / kBits;

  // A raw pair is worth 2^-kDeficit of its values. E2M1's bits go to the low end of T's exponent.
  // Integers are subnormal in bf16, and in an odd field of int4 worth sixteen times as much.
  static constexpr bool kIsSubnormal = is_integer(Code) && kIsBf16;
  static constexpr int kDeficit = is_integer(Code) ? (kIsBf16 ? 133 : 0) : kIsBf16 ? 126 : 14;

  // E4M3's largest value, times two to this, still fits T.
  static constexpr int kNvfp4Headroom = kIsBf16 ? 118 : 7;

  // In fp16, an integer's bits go to the low end of the mantissa of 1024.
  static constexpr uint32_t kOffset = 0x64006400U;

  // The pair in `field` of a word.
  WF_DEVICE static uint32_t raw(uint32_t word, int field) {
    if constexpr (Code == PackedCode::kInt4 && kIsBf16) {
      return word >> field / 2 * 8 & 0x000F000FU << field % 2 * 4;
    } else if constexpr (Code == PackedCode::kInt4) {
      // An odd field is as well placed for an offset of 64, which saves its shift.
      const bool odd = field % 2 == 1;
      return isa::and_xor(word >> field / 2 * 8, odd ? 0x00F000F0U : 0x000F000FU,
                          odd ? 0x54005400U : kOffset);
    } else if constexpr (Code == PackedCode::kInt8) {
      return isa::permute_bytes(word, kIsBf16 ? 0 : kOffset, field == 0 ? 0x5250 : 0x5351);
    } else if constexpr (kIsBf16) {
      // One product copies the nibble to where its sign belongs, and to where the rest does.
      const int odd = field % 2 * 4;
      return (word >> field / 2 * 8 & 0x000F000FU << odd) * (0x1040U >> odd) & 0x81C081C0U;
    } else {
      const uint32_t rest = field < 3 ? word << (9 - 4 * field) : word >> 3;
      return isa::and_xor(rest, 0x0E000E00U, word << (12 - 4 * field) & 0x80008000U);
    }
  }

  // The last argument of `centred`, from a zero point in the low bits of each half.
  WF_DEVICE static uint32_t zeros(uint32_t halves, int field) {
    if constexpr (kIsSubnormal) return isa::multiply_pairs<T>(halves, 0xFF00FF00U);  // -2^127
    return is_odd(field) ? raw(halves << 4, 1) : raw(halves, 0);
  }
  static constexpr uint32_t kDefaultZeros = 0x10001U << (kBits - 1);

  // A pair of integers less their zero points, exactly, and divided by kCentredDivisor.
  static constexpr float kCentredDivisor = kIsSubnormal ? 64.0F : 1.0F;
  WF_DEVICE static uint32_t centred(uint32_t word, int field, uint32_t zero_points) {
    if constexpr (!kIsSubnormal) return isa::subtract_pairs<T>(raw(word, field), zero_points);
    const uint32_t factor = is_odd(field) ? 0x7D007D00U : 0x7F007F00U;  // 2^123, or 2^127
    return isa::fma_pairs<T>(raw(word, field), factor, zero_points);
  }

  WF_HOST_DEVICE static constexpr bool is_odd(int field) { return kBits == 4 && field % 2 == 1; }
};

// Bytes `first` and `second` of a word, each in a half of its own.
WF_DEVICE uint32_t widen_bytes(uint32_t word, unsigned first, unsigned second) {
  return isa::permute_bytes(word, 0, 0x4040U | first | second << 8);
}

// The two scales of an integer code in a word of a record. `lows` is 0 unless they are fp32.
WF_DEVICE Vector<float, 2> scales_in(uint32_t word, uint32_t lows, ScaleType type) {
  if (type == ScaleType::kFp16) {
    return {{isa::to_float(Fp16{static_cast<uint16_t>(word)}),
             isa::to_float(Fp16{static_cast<uint16_t>(word >> 16)})}};
  }
  return {{bit_cast<float>(isa::permute_bytes(lows, word, 0x5410)),
           bit_cast<float>(isa::permute_bytes(lows, word, 0x7632))}};
}

WF_HOST_DEVICE constexpr float power_of_two(int exponent) {
  return bit_cast<float>((exponent + 127) << 23);
}

// The power of two that a matrix's scales are divided by, so that its values suit any 16-bit type.
struct ScaleRange {
  float largest;  // see PackedWeight::largest

  [[nodiscard]] WF_DEVICE int exponent() const {
    return clamp(static_cast<int>(bit_cast<uint32_t>(largest) >> 23) - 127, -126, 126);
  }
  [[nodiscard]] WF_DEVICE float down() const { return power_of_two(-exponent()); }

  // These two are NaN if any scale is not finite, since 16-bit arithmetic may lose that.
  [[nodiscard]] WF_DEVICE float checked(float value) const {
    return is_finite(largest) ? value : kNan;
  }
  [[nodiscard]] WF_DEVICE float up() const { return checked(power_of_two(exponent())); }
};

}  // namespace wavefit
