// Gives a function the calling convention of a kernel on the stable ABI.
#pragma once

#include <type_traits>
#include <utility>

#include "tensor.h"

namespace wavefit::torch {

// A schema's `Tensor?`.
struct OptionalTensor : Tensor {
  using Tensor::Tensor;
};

// A kernel owns its arguments. An optional one is null, or a value from `new`.
template <class T>
T unboxed(StableIValue value) {
  // NOLINTBEGIN(performance-no-int-to-ptr)
  if constexpr (std::is_same_v<T, Tensor>) {
    return Tensor(reinterpret_cast<AtenTensorHandle>(value));
  } else if constexpr (std::is_same_v<T, OptionalTensor>) {
    const std::unique_ptr<StableIValue> box(reinterpret_cast<StableIValue*>(value));
    return OptionalTensor(box ? reinterpret_cast<AtenTensorHandle>(*box) : nullptr);
  } else if constexpr (std::is_same_v<T, bool>) {
    return (value & 0xFF) != 0;
  } else {
    static_assert(std::is_same_v<T, int64_t>);
    return static_cast<int64_t>(value);
  }
  // NOLINTEND(performance-no-int-to-ptr)
}

template <class... Arguments>
Tensor call_with(Tensor (*kernel)(Arguments...), const StableIValue* stack) {
  return [&]<size_t... Index>(std::index_sequence<Index...>) {
    return kernel(unboxed<std::remove_cvref_t<Arguments>>(stack[Index])...);
  }(std::index_sequence_for<Arguments...>());
}

// For a schema that returns `Tensor?`.
template <auto Kernel>
void boxed(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) noexcept {
  Tensor result = call_with(Kernel, stack);
  auto* box = result ? new (std::nothrow) StableIValue : nullptr;
  if (box != nullptr) *box = reinterpret_cast<StableIValue>(result.release());
  stack[0] = reinterpret_cast<StableIValue>(box);
}

}  // namespace wavefit::torch
