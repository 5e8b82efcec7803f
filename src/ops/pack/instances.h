#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_KERNELS_pack(X)               \
  X(pack_codes, PackKernel, PackCodes)   \
  X(pack_scales, PackKernel, PackScales) \
  X(unpack, PackKernel, Unpack)          \
  X(dequantize_packed, PackKernel, DequantizePacked)
// clang-format on
