// Moves floating-point elements between global memory and fp32 registers.
#pragma once

#include <type_traits>

#include "core/matrix.h"
#include "isa/isa.h"

namespace wavefit {

template <class T>
WF_DEVICE T round_to(float value) {
  if constexpr (sizeof(T) == 4) {
    return value;
  } else {
    return T{static_cast<uint16_t>(isa::round_pair<T>(value, 0.0F))};
  }
}

template <class T>
WF_DEVICE float load_element(const T* address) {
  return isa::to_float(isa::load<T>(address));
}

// The elements of type T in 16 bytes.
template <class T>
inline constexpr int kVectorElements = 16 / sizeof(T);

template <class T>
WF_DEVICE float element_of(const Words<4>& vector, int i) {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<float>(vector[i]);
  } else {
    return isa::to_float(T{static_cast<uint16_t>(vector[i / 2] >> (i % 2 * 16))});
  }
}

// The slow way to fill a vector, for any stride and alignment: elements `first` onwards of a row,
// with zeros in place of those outside [0, length).
template <class T, class Index>
WF_DEVICE Words<4> gather_vector(const T* row, int64_t stride, Index first, Index length) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  constexpr int kPerWord = 4 / sizeof(T);
  Words<4> vector{};
  WF_UNROLL
  for (int i = 0; i < kVectorElements<T>; ++i) {
    const Index index = first + i;
    const auto bits = isa::load_if<Bits>(index >= 0 && index < length, row + index * stride);
    vector[i / kPerWord] |= uint32_t{bits} << (i % kPerWord * 16);
  }
  return vector;
}

// Rounds a vector's worth of floats to T.
template <class T>
WF_DEVICE Words<4> round_vector(const float (&values)[kVectorElements<T>]) {
  Words<4> vector;
  WF_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      vector[i] = bit_cast<uint32_t>(values[i]);
    } else {
      vector[i] = isa::round_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  return vector;
}

WF_DEVICE float load_bias(const Bias& bias, int column) {
  if (bias.data == nullptr) return 0.0F;
  const int64_t index = column * bias.stride;
  if (bias.type == FloatType::kFp32)
    return load_element(static_cast<const Fp32*>(bias.data) + index);
  const auto bits = isa::load<uint16_t>(static_cast<const uint16_t*>(bias.data) + index);
  return bias.type == FloatType::kBf16 ? isa::to_float(Bf16{bits}) : isa::to_float(Fp16{bits});
}

}  // namespace wavefit
