// The kernels that run before and after a main loop.
#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_KERNELS_gemm_helpers(X)      \
  X(gemm_decode_panel, GemmDecodePanel) \
  X(gemm_upload, GemmUpload)            \
  X(gemm_join, SplitKReduce)            \
  X(gemm_repack, GemmRepack)
// clang-format on
