// These are named by the types of mma_a and mma_b.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/hopper/config.h"

// clang-format off
#define WF_HOPPER_8BIT(X, name, a, b, narrow, promotes) \
  X(name, Hopper8BitKernel,                             \
    HopperVariant{ElementType::a, ElementType::b, LoaderKind::kTma, narrow, false, false, promotes})

#define WF_HOPPER_8BIT_TYPES(X, name, narrow, promotes)                   \
  WF_HOPPER_8BIT(X, name##_e4m3_e4m3, kE4m3fn, kE4m3fn, narrow, promotes) \
  WF_HOPPER_8BIT(X, name##_e4m3_e5m2, kE4m3fn, kE5m2, narrow, promotes)   \
  WF_HOPPER_8BIT(X, name##_e5m2_e4m3, kE5m2, kE4m3fn, narrow, promotes)   \
  WF_HOPPER_8BIT(X, name##_e5m2_e5m2, kE5m2, kE5m2, narrow, promotes)     \
  WF_HOPPER_8BIT(X, name##_int8, kInt8, kInt8, narrow, promotes)

#define WF_KERNELS_hopper_8bit(X)                                  \
  WF_HOPPER_8BIT_TYPES(X, gemm_hopper_8bit_wide, false, false)     \
  WF_HOPPER_8BIT_TYPES(X, gemm_hopper_8bit_narrow, true, false)    \
  WF_HOPPER_8BIT_TYPES(X, gemm_hopper_promoting_wide, false, true) \
  WF_HOPPER_8BIT_TYPES(X, gemm_hopper_promoting_narrow, true, true)
// clang-format on
