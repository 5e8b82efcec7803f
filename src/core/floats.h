// The floating-point storage types. Arithmetic is always done in float.
#pragma once

#include <cstdint>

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

}  // namespace wavefit
