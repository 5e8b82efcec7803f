// A packed weight's kernels. Those for `a @ w` are only wide, since it seldom has few tokens.
#pragma once

#include "ops/matmul/hopper/instances/forms.h"

// clang-format off
#define WF_HOPPER_PACKED_OF(X, name, type, narrow, a_mn_major, code, fits)                       \
  X(name, HopperPacked, HopperVariant{type, type, LoaderKind::kPacked, narrow, a_mn_major, false, \
                                      false, PackedDecoding::of(PackedCode::code, type, fits)})

#define WF_HOPPER_PACKED_TYPES(X, name, ...)                          \
  WF_HOPPER_PACKED_OF(X, name##_bf16, ElementType::kBf16, __VA_ARGS__) \
  WF_HOPPER_PACKED_OF(X, name##_fp16, ElementType::kFp16, __VA_ARGS__)

#define WF_HOPPER_PACKED(X, name, code, fits, fits_mn_major)                        \
  WF_HOPPER_PACKED_TYPES(X, gemm_hopper_##name##_wide_dd, false, false, code, fits)  \
  WF_HOPPER_PACKED_TYPES(X, gemm_hopper_##name##_narrow_dd, true, false, code, fits) \
  WF_HOPPER_PACKED_TYPES(X, gemm_hopper_##name##_wide_ld, false, true, code, fits_mn_major)

#define WF_KERNELS_hopper_packed_int4(X)       \
  WF_HOPPER_PACKED(X, int4, kInt4, true, true) \
  WF_HOPPER_PACKED(X, int4_split, kInt4, false, false)

#define WF_KERNELS_hopper_packed_int8(X)       \
  WF_HOPPER_PACKED(X, int8, kInt8, true, true) \
  WF_HOPPER_PACKED(X, int8_split, kInt8, false, false)

#define WF_KERNELS_hopper_packed_fp4(X)          \
  WF_HOPPER_PACKED(X, mxfp4, kMxfp4, true, true) \
  WF_HOPPER_PACKED(X, nvfp4, kNvfp4, true, false)
// clang-format on
