// The 8-bit number formats, and the one rule for rounding to them.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/arithmetic.h"

namespace wavefit {

enum class Type8 : uint8_t { kE4m3fn, kE5m2, kE4m3fnuz, kE5m2fnuz, kInt8 };

struct Format8 {
  Type8 type;
  float largest;
  int mantissa_bits;
  int least_exponent;  // of a normal number, biased as in fp32
  bool unsigned_zero;  // and so 0x80 is NaN
};

constexpr Format8 format_of(Type8 type) {
  switch (type) {
    case Type8::kE4m3fn: return {type, 448.0F, 3, 127 - 6, false};
    case Type8::kE5m2: return {type, 57344.0F, 2, 127 - 14, false};
    case Type8::kE4m3fnuz: return {type, 240.0F, 3, 127 - 7, true};
    case Type8::kE5m2fnuz: return {type, 57344.0F, 2, 127 - 15, true};
    case Type8::kInt8: break;
  }
  return {type, 127.0F, 0, 0, true};
}

// Rounds to nearest even. Whatever is too large, infinity included, gives the largest magnitude.
// NaN stays NaN.
WF_HOST_DEVICE uint32_t round_to_fp8(float value, const Format8& format) {
  const uint32_t magnitude = magnitude_bits(value);
  const uint32_t limited = min(magnitude, bit_cast<uint32_t>(format.largest));
  const uint32_t exponent = max(limited >> 23, format.least_exponent);
  // Beside this, a float's last bit is worth the format's last bit.
  const uint32_t shifter = (exponent + 23 - format.mantissa_bits) << 23;
  const uint32_t steps =
      bit_cast<uint32_t>(bit_cast<float>(limited) + bit_cast<float>(shifter)) - shifter;
  const uint32_t code = steps + ((exponent - format.least_exponent) << format.mantissa_bits);
  if (magnitude > 0x7F800000U) return format.unsigned_zero ? 0x80U : 0x7FU;
  return format.unsigned_zero && code == 0 ? 0 : code | (bit_cast<uint32_t>(value) >> 24 & 0x80U);
}

// The same, within +-127. NaN gives 0.
WF_HOST_DEVICE uint32_t round_to_int8(float value) {
  constexpr float kShifter = 0x1.8p23F;
  if (magnitude_bits(value) > 0x7F800000U) return 0;
  return bit_cast<uint32_t>(clamp(value, -127.0F, 127.0F) + kShifter) & 0xFFU;
}

// The scale of a region whose largest magnitude is `amax`. It is never zero.
WF_HOST_DEVICE float scale_for(float amax, const Format8& format) {
  const float scale = amax / format.largest;
  if (amax == 0.0F) return 1.0F;
  // A subnormal one has few digits, so it goes a step up, or the largest elements might saturate.
  return scale < FLT_MIN ? scale + 0x1p-149F : scale;
}

enum class Scaling : uint8_t { kTensor, kRow, kBlock1x128, kBlock128x128 };

inline constexpr int kScaleBlock = 128;

}  // namespace wavefit
