// Integer helpers for the host and the device.
#pragma once

#include <cstdint>
#include <numbers>
#include <type_traits>

#include "core/annotations.h"

namespace wavefit {

template <class T>
WF_HOST_DEVICE constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
WF_HOST_DEVICE constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min and its relatives are not callable from device code.
template <class T>
WF_HOST_DEVICE constexpr T min(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}

template <class T>
WF_HOST_DEVICE constexpr T max(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}

template <class T>
WF_HOST_DEVICE constexpr T clamp(T value, std::type_identity_t<T> low,
                                 std::type_identity_t<T> high) {
  return min(max(value, low), high);
}

template <class To, class From>
WF_HOST_DEVICE constexpr To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

// A float's magnitude as an integer. These order like the floats, with NaN above all, so a maximum
// of them keeps a NaN.
WF_HOST_DEVICE uint32_t magnitude_bits(float value) {
  return bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
}

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kNan = __builtin_nanf("");

WF_HOST_DEVICE bool is_finite(float value) { return magnitude_bits(value) < 0x7F800000U; }

WF_HOST_DEVICE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace wavefit
