// How a family lists its compiled kernels. A list is a macro that calls X(name, Class, variant) for
// each. The device compiles Class<variant> under that name, and the host searches the variants.
#pragma once

#include "core/floats.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define WF_FOR_16_BIT(X, name, Class, Variant, ...)                           \
  X(name##_bf16, Class, Variant{FloatType::kBf16 __VA_OPT__(, ) __VA_ARGS__}) \
  X(name##_fp16, Class, Variant{FloatType::kFp16 __VA_OPT__(, ) __VA_ARGS__})
#define WF_FOR_FLOATS(X, name, Class, Variant, ...)   \
  WF_FOR_16_BIT(X, name, Class, Variant, __VA_ARGS__) \
  X(name##_fp32, Class, Variant{FloatType::kFp32 __VA_OPT__(, ) __VA_ARGS__})

// As X, this makes a list into the rows of an array of Instance.
#define WF_INSTANCE(name, Class, ...) {#name, __VA_ARGS__},
// NOLINTEND(bugprone-macro-parentheses)

namespace wavefit {

template <class Variant>
struct Instance {
  const char* kernel;
  Variant variant;
};

// Null if there is no such instance.
template <class Variant, int Count>
const char* kernel_for(const Instance<Variant> (&instances)[Count], const Variant& variant) {
  for (const Instance<Variant>& instance : instances) {
    if (instance.variant == variant) return instance.kernel;
  }
  return nullptr;
}

// The Class of a kernel whose variant is only its type.
template <template <class> class Kernel>
struct ByType {
  template <FloatType Type>
  using For = Kernel<Storage<Type>>;
};

}  // namespace wavefit
