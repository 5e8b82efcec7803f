// The kernels with an expert layer's activation in their epilogue: see device/gating.h.
#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/hopper/config.h"

// clang-format off
#define WF_HOPPER_GATED_OF(X, name, Kernel, type, loader, narrow, promotes, decoding)             \
  X(name, Kernel, HopperVariant{ElementType::type, ElementType::type, LoaderKind::loader, narrow, \
                                false, false, promotes, decoding, true})

#define WF_HOPPER_GATED(X, name, Kernel, type, loader, ...)                                      \
  WF_HOPPER_GATED_OF(X, gemm_hopper_gated_##name##_wide, Kernel, type, loader, false, __VA_ARGS__) \
  WF_HOPPER_GATED_OF(X, gemm_hopper_gated_##name##_narrow, Kernel, type, loader, true, __VA_ARGS__)

#define WF_HOPPER_GATED_PACKED(X, name, code, fits)             \
  WF_HOPPER_GATED(X, name, HopperPacked, kBf16, kPacked, false, \
                  PackedDecoding::of(PackedCode::code, ElementType::kBf16, fits))

#define WF_KERNELS_hopper_gated(X)                                                          \
  WF_HOPPER_GATED(X, dense, HopperKernel<TmaLoaderA>::For, kBf16, kTma, false, {})          \
  WF_HOPPER_GATED(X, 4bit, HopperKernel<FourBitLoaderA>::For, kBf16, kFourBit, false, {})   \
  WF_HOPPER_GATED(X, e4m3, Hopper8BitKernel, kE4m3fn, kTma, true, {})

#define WF_KERNELS_hopper_gated_packed(X)             \
  WF_HOPPER_GATED_PACKED(X, int4, kInt4, true)        \
  WF_HOPPER_GATED_PACKED(X, int4_split, kInt4, false) \
  WF_HOPPER_GATED_PACKED(X, mxfp4, kMxfp4, true)      \
  WF_HOPPER_GATED_PACKED(X, nvfp4, kNvfp4, true)
// clang-format on
