// The forms of the 16-bit kernels. The letters name the left and the right operand's contiguous
// axis: depth or lines.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/hopper/config.h"

// clang-format off
#define WF_HOPPER_TYPES(X, name, Loader, ...)                                                                   \
  X(name##_bf16, HopperKernel<Loader>::For, HopperVariant{ElementType::kBf16, ElementType::kBf16, __VA_ARGS__}) \
  X(name##_fp16, HopperKernel<Loader>::For, HopperVariant{ElementType::kFp16, ElementType::kFp16, __VA_ARGS__})

#define WF_HOPPER_WIDTHS(X, name, letters, Loader, source, ...)                             \
  WF_HOPPER_TYPES(X, name##_wide_##letters, Loader, LeftSource::source, false, __VA_ARGS__) \
  WF_HOPPER_TYPES(X, name##_narrow_##letters, Loader, LeftSource::source, true, __VA_ARGS__)

#define WF_HOPPER_FORMS(X, name, Loader, source, mma_b, b_mn_major)      \
  WF_HOPPER_WIDTHS(X, name, d##mma_b, Loader, source, false, b_mn_major) \
  WF_HOPPER_WIDTHS(X, name, l##mma_b, Loader, source, true, b_mn_major)
// clang-format on
