// Conversions between float and the storage types, rounding to nearest even.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/arithmetic.h"
#include "core/floats.h"

namespace wavefit::cpu {

inline float to_float(Fp32 value) { return value; }

inline float to_float(Bf16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

inline float to_float(Fp16 value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000U} << 16;
  const uint32_t magnitude = value.bits & 0x7FFFU;
  if (magnitude >= 0x7C00U) return bit_cast<float>(sign | 0x7F800000U | magnitude << 13);
  if (magnitude >= 0x0400U) return bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

// Compares bits, so that a NaN wins.
template <class T>
float largest_magnitude(const T* values, int64_t count, float so_far = 0.0F) {
  uint32_t largest = magnitude_bits(so_far);
  for (int64_t i = 0; i < count; ++i) largest = max(largest, magnitude_bits(to_float(values[i])));
  return bit_cast<float>(largest);
}

// Drops the low `Bits` bits.
template <int Bits>
constexpr uint32_t round_off(uint32_t value) {
  return (value + (1U << (Bits - 1)) - 1 + (value >> Bits & 1U)) >> Bits;
}

inline uint32_t fp16_magnitude(uint32_t magnitude) {
  if (magnitude > 0x7F800000U) return 0x7FFFU;
  if (magnitude >= bit_cast<uint32_t>(65536.0F)) return 0x7C00U;
  if (magnitude >= bit_cast<uint32_t>(0x1p-14F)) return round_off<13>(magnitude - (112U << 23));
  // Beside 0.5, a float's last bit is worth fp16's smallest step.
  return bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<uint32_t>(0.5F);
}

template <class T>
T round_to(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = magnitude_bits(value);
  if constexpr (std::is_same_v<T, Bf16>) {
    return {static_cast<uint16_t>(magnitude > 0x7F800000U ? 0x7FFFU : round_off<16>(bits))};
  } else if constexpr (std::is_same_v<T, Fp16>) {
    return {static_cast<uint16_t>((bits >> 16 & 0x8000U) | fp16_magnitude(magnitude))};
  } else {
    return value;
  }
}

}  // namespace wavefit::cpu
