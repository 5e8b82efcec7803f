// Which experts each token goes to. A slot is one of a token's choices, and the slots that have an
// expert get a row each, in the order of their experts.
#pragma once

#include <cmath>

#include "core/arithmetic.h"
#include "core/floats.h"

namespace wavefit::moe {

// `Access` is DeviceAccess or cpu::Access.
template <class Access, class T>
WF_HOST_DEVICE float widened(T value) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return bit_cast<float>(uint32_t{value.bits} << 16);
  } else if constexpr (std::is_same_v<T, Fp16>) {
    return Access::to_float(value);
  } else {
    return value;
  }
}

template <class Access>
WF_HOST_DEVICE float load_float(const void* data, int64_t index, FloatType type) {
  if (type == FloatType::kFp32)
    return Access::template load<float>(static_cast<const float*>(data) + index);
  const auto bits = Access::template load<uint16_t>(static_cast<const uint16_t*>(data) + index);
  return type == FloatType::kBf16 ? widened<Access>(Bf16{bits}) : widened<Access>(Fp16{bits});
}

struct Routing {
  static constexpr int kNone = -1;

  const void* indices;  // both are contiguous [tokens, top]
  const void* weights;
  int tokens;
  int top;
  int experts;
  bool wide_indices;
  FloatType weight_type;

  [[nodiscard]] WF_HOST_DEVICE int slots() const { return tokens * top; }

  // Those that get a token, if tokens choose at random.
  [[nodiscard]] double likely_experts() const {
    return experts * (1 - std::pow(1 - min(1.0 * top / experts, 1.0), tokens));
  }

  // What one expert may well have: twice the mean.
  [[nodiscard]] int likely_slots() const { return min(tokens, ceil_div(2 * slots(), experts)); }

  template <class Access>
  [[nodiscard]] WF_HOST_DEVICE int expert(int slot) const {
    // Both widths take the same two loads, so that a loop over slots has no branch.
    const auto* low =
        static_cast<const uint32_t*>(indices) + (int64_t{slot} << (wide_indices ? 1 : 0));
    const auto index = Access::template load<uint32_t>(low);
    const auto high = Access::template load<uint32_t>(low + (wide_indices ? 1 : 0));
    const bool inside = index < static_cast<uint32_t>(experts) && (!wide_indices || high == 0);
    return inside ? static_cast<int>(index) : kNone;
  }

  template <class Access>
  [[nodiscard]] WF_HOST_DEVICE float weight(int slot) const {
    return load_float<Access>(weights, slot, weight_type);
  }
};

struct SortParams {
  static constexpr int kMaxThreads = 1024;

  Routing routing;
  int32_t* ends;    // of each expert's rows
  int32_t* places;  // each slot's row, or kNone
};

}  // namespace wavefit::moe
