// A name has the greatest width. Then come the layouts of mma_a and mma_b, where d is K-major and l
// is MN-major, or else their 8-bit types.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/hopper/small/config.h"

// clang-format off
#define WF_SMALL(X, name, a, b, ...) \
  X(gemm_hopper_small_##name, HopperSmall, SmallVariant{ElementType::a, ElementType::b, __VA_ARGS__})

#define WF_SMALL_TYPES(X, name, ...)                  \
  WF_SMALL(X, name##_bf16, kBf16, kBf16, __VA_ARGS__) \
  WF_SMALL(X, name##_fp16, kFp16, kFp16, __VA_ARGS__)

#define WF_SMALL_LAYOUTS(X, width)                      \
  WF_SMALL_TYPES(X, n##width##_dd, width, false, false) \
  WF_SMALL_TYPES(X, n##width##_dl, width, false, true)  \
  WF_SMALL_TYPES(X, n##width##_ld, width, true, false)  \
  WF_SMALL_TYPES(X, n##width##_ll, width, true, true)

#define WF_SMALL_BYTES(X, types, a, b)   \
  WF_SMALL(X, n128_##types, a, b, 128) \
  WF_SMALL(X, n192_##types, a, b, 192) \
  WF_SMALL(X, n256_##types, a, b, 256)

#define WF_SMALL_FP8(X, types, a, b)                                     \
  WF_SMALL_BYTES(X, types, a, b)                                         \
  WF_SMALL(X, promoting_n64_##types, a, b, 64, false, false, true) \
  WF_SMALL(X, promoting_n128_##types, a, b, 128, false, false, true)

#define WF_KERNELS_hopper_small(X) \
  WF_SMALL_LAYOUTS(X, 64) WF_SMALL_LAYOUTS(X, 128) WF_SMALL_LAYOUTS(X, 192) WF_SMALL_LAYOUTS(X, 256)

#define WF_KERNELS_hopper_small_8bit(X)        \
  WF_SMALL_FP8(X, e4m3_e4m3, kE4m3fn, kE4m3fn) \
  WF_SMALL_FP8(X, e4m3_e5m2, kE4m3fn, kE5m2)   \
  WF_SMALL_FP8(X, e5m2_e4m3, kE5m2, kE4m3fn)   \
  WF_SMALL_BYTES(X, int8, kInt8, kInt8)

#define WF_SMALL_DECODING(X, width)                                                \
  WF_SMALL_TYPES(X, decoding_n##width##_dd, width, false, false, false, true) \
  WF_SMALL_TYPES(X, decoding_n##width##_ld, width, true, false, false, true)

#define WF_KERNELS_hopper_small_decoding(X) WF_SMALL_DECODING(X, 128) WF_SMALL_DECODING(X, 192)

#define WF_KERNELS_hopper_chained(X)                                        \
  WF_FOR_16_BIT(X, gemm_hopper_chained_m8, HopperChained, ChainedVariant, 8)   \
  WF_FOR_16_BIT(X, gemm_hopper_chained_m16, HopperChained, ChainedVariant, 16) \
  WF_FOR_16_BIT(X, gemm_hopper_chained_m32, HopperChained, ChainedVariant, 32)
// clang-format on
