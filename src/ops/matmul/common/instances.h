// The kernels that run before and after a main loop.
#pragma once

#include "ops/common/instances.h"

// clang-format off
#define WF_KERNELS_gemm_helpers(X)      \
  X(gemm_decode_panel, GemmDecodePanel, Dequant) \
  X(gemm_decode_packed_panel, GemmDecodePanel, PackedDequant) \
  X(gemm_upload, GemmUpload)            \
  X(gemm_join, SplitKReduce)            \
  X(gemm_repack, GemmRepack)
// clang-format on
