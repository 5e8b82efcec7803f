#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_KERNELS_norm(X)                                                            \
  WF_FOR_FLOATS(X, rms_norm, RowKernel, RowVariant, RowOp::kRmsNorm, true)            \
  WF_FOR_FLOATS(X, rms_norm_unaligned, RowKernel, RowVariant, RowOp::kRmsNorm, false) \
  WF_FOR_FLOATS(X, swiglu, RowKernel, RowVariant, RowOp::kSwiglu, true)               \
  WF_FOR_FLOATS(X, swiglu_unaligned, RowKernel, RowVariant, RowOp::kSwiglu, false)
// clang-format on
