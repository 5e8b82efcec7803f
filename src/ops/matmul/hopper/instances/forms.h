// The 16-bit kernels. Two letters give the layouts of mma_a and mma_b: d is K-major, l is MN-major.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/hopper/config.h"

// clang-format off
#define WF_HOPPER_TYPES(X, name, Loader, ...)                                                                   \
  X(name##_bf16, HopperKernel<Loader>::For, HopperVariant{ElementType::kBf16, ElementType::kBf16, __VA_ARGS__}) \
  X(name##_fp16, HopperKernel<Loader>::For, HopperVariant{ElementType::kFp16, ElementType::kFp16, __VA_ARGS__})

#define WF_HOPPER_WIDTHS(X, name, letters, Loader, kind, ...)                             \
  WF_HOPPER_TYPES(X, name##_wide_##letters, Loader, LoaderKind::kind, false, __VA_ARGS__) \
  WF_HOPPER_TYPES(X, name##_narrow_##letters, Loader, LoaderKind::kind, true, __VA_ARGS__)

#define WF_HOPPER_FORMS(X, name, Loader, kind, b_letter, b_mn_major)      \
  WF_HOPPER_WIDTHS(X, name, d##b_letter, Loader, kind, false, b_mn_major) \
  WF_HOPPER_WIDTHS(X, name, l##b_letter, Loader, kind, true, b_mn_major)
// clang-format on
