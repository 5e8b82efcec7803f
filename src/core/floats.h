// The storage types. Arithmetic is always done in float.
#pragma once

#include <cstdint>

#include <type_traits>
#include "core/annotations.h"

namespace wavefit {

struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

using Fp32 = float;

enum class FloatType : uint8_t { kBf16, kFp16, kFp32 };

WF_HOST_DEVICE constexpr int size_of(FloatType type) { return type == FloatType::kFp32 ? 4 : 2; }

// Calls `function` with a zero of the storage type that `type` names.
template <class Function>
auto with_type(FloatType type, const Function& function) {
  if (type == FloatType::kBf16) return function(Bf16{});
  if (type == FloatType::kFp16) return function(Fp16{});
  return function(Fp32{});
}

template <FloatType Type>
using Storage = std::conditional_t<Type == FloatType::kBf16, Bf16,
                                   std::conditional_t<Type == FloatType::kFp16, Fp16, Fp32>>;

enum class ElementType : uint8_t { kBf16, kFp16, kE4m3fn, kE5m2, kE4m3fnuz, kE5m2fnuz, kInt8 };

WF_HOST_DEVICE constexpr int size_of(ElementType type) {
  return type <= ElementType::kFp16 ? 2 : 1;
}

constexpr ElementType element_type(FloatType type) {
  return type == FloatType::kFp16 ? ElementType::kFp16 : ElementType::kBf16;
}

constexpr const char* name_of(ElementType type) {
  constexpr const char* kNames[] = {"bf16",     "fp16",     "e4m3fn", "e5m2",
                                    "e4m3fnuz", "e5m2fnuz", "int8"};
  return kNames[static_cast<int>(type)];
}

constexpr bool is_ocp_fp8(ElementType type) {
  return type == ElementType::kE4m3fn || type == ElementType::kE5m2;
}

constexpr bool is_fnuz(ElementType type) {
  return type == ElementType::kE4m3fnuz || type == ElementType::kE5m2fnuz;
}

}  // namespace wavefit
