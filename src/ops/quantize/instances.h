#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_QUANTIZE4(X) WF_FOR_FLOATS(X, quantize4, ByType<Quantize4>::For, FloatType)

#define WF_DEQUANTIZE4(X) WF_FOR_FLOATS(X, dequantize4, ByType<Dequantize4>::For, FloatType)

#define WF_QUANTIZE8(X) WF_FOR_FLOATS(X, quantize8, ByType<DynamicQuantize8>::For, FloatType)

#define WF_QUANTIZE8_STATIC(X) \
  WF_FOR_FLOATS(X, quantize8_static, ByType<StaticQuantize8>::For, FloatType)

#define WF_KERNELS_quantize(X) \
  WF_QUANTIZE4(X) X(quantize4_nest_scales, NestScales) WF_DEQUANTIZE4(X) WF_QUANTIZE8(X) \
  WF_QUANTIZE8_STATIC(X)
// clang-format on
