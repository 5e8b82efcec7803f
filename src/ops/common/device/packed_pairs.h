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

  // E2M1's bits go to the low end of T's exponent, where they are worth 2^-kDeficit of their value.
  static constexpr int kDeficit = is_integer(Code) ? 0 : kIsBf16 ? 126 : 14;

  // E4M3's largest value, times two to this, still fits T.
  static constexpr int kNvfp4Headroom = kIsBf16 ? 118 : 7;

  // An integer's bits go to the low end of the mantissa of this power of two: 128, or 1024.
  static constexpr uint32_t kOffset = kIsBf16 ? 0x43004300U : 0x64006400U;

  // The pair in `field` of a word, with an offset if they are integers. So do their zero points.
  WF_DEVICE static uint32_t raw(uint32_t word, int field) {
    if constexpr (Code == PackedCode::kInt4 && !kIsBf16) {
      // An odd field is as well placed for an offset of 64, which saves its shift.
      const bool odd = field % 2 == 1;
      return isa::and_xor(word >> field / 2 * 8, odd ? 0x00F000F0U : 0x000F000FU,
                          odd ? 0x54005400U : kOffset);
    } else if constexpr (Code == PackedCode::kInt4) {
      return isa::and_xor(word >> 4 * field, 0x000F000FU, kOffset);
    } else if constexpr (Code == PackedCode::kInt8 && !kIsBf16) {
      return isa::permute_bytes(word, kOffset, field == 0 ? 0x5250 : 0x5351);
    } else if constexpr (Code == PackedCode::kInt8) {
      // bf16 has room for seven bits. The eighth decides between subtracting 128 and 256.
      word >>= 8 * field;
      return isa::subtract_pairs<T>(isa::and_xor(word, 0x007F007FU, kOffset),
                                    isa::and_xor(word, 0x00800080U, kOffset | 0x00800080U));
    } else if constexpr (kIsBf16) {
      // One product copies the nibble to where its sign belongs, and to where the rest does.
      const int odd = field % 2 * 4;
      return (word >> field / 2 * 8 & 0x000F000FU << odd) * (0x1040U >> odd) & 0x81C081C0U;
    } else {
      const uint32_t rest = field < 3 ? word << (9 - 4 * field) : word >> 3;
      return isa::and_xor(rest, 0x0E000E00U, word << (12 - 4 * field) & 0x80008000U);
    }
  }

  // What to subtract from raw(word, field), from a zero point in the low bits of each half.
  WF_DEVICE static uint32_t zeros(uint32_t halves, int field) {
    const bool is_odd = Code == PackedCode::kInt4 && !kIsBf16 && field % 2 == 1;
    return is_odd ? raw(halves << 4, 1) : raw(halves, 0);
  }
  static constexpr uint32_t kDefaultZeros = 0x10001U << (kBits - 1);

  // Integers that are about to be scaled can be subnormal bf16 instead, and need no offset. A pair
  // is worth 2^-133 of its codes, or in an odd field of int4 sixteen times that.
  static constexpr int kSubnormalDeficit = 133;
  WF_DEVICE static uint32_t subnormal(uint32_t word, int field) {
    if constexpr (kBits == 8) return isa::permute_bytes(word, 0, field == 0 ? 0x4240 : 0x4341);
    return word >> field / 2 * 8 & 0x000F000FU << field % 2 * 4;
  }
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
