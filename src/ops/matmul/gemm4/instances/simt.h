#pragma once

#include "ops/common/instances.h"
#include "ops/matmul/gemm4/config.h"

// clang-format off
#define WF_GEMM4_SIMT(X)                                                                 \
  WF_FOR_FLOATS(X, gemm4_simt_m1_n1, SimtKernel, Gemm4Variant, Gemm4Method::kSimt, 1, 1) \
  WF_FOR_FLOATS(X, gemm4_simt_m4_n1, SimtKernel, Gemm4Variant, Gemm4Method::kSimt, 4, 1)

#define WF_GEMM4_UNTRANSPOSED(X) \
  WF_FOR_FLOATS(X, gemm4_untransposed, ByType<Gemm4Untransposed>::For, FloatType)

#define WF_KERNELS_gemm4_simt(X) WF_GEMM4_SIMT(X) WF_GEMM4_UNTRANSPOSED(X)

// Not for AMD, which keeps to four rows in a workgroup.
#define WF_KERNELS_gemm4_simt_tall(X)                                                            \
  X(gemm4_simt_m1_n4_fp32, SimtKernel, Gemm4Variant{FloatType::kFp32, Gemm4Method::kSimt, 1, 4}) \
  X(gemm4_simt_m1_n8_fp32, SimtKernel, Gemm4Variant{FloatType::kFp32, Gemm4Method::kSimt, 1, 8}) \
  X(gemm4_simt_m4_n4_fp32, SimtKernel, Gemm4Variant{FloatType::kFp32, Gemm4Method::kSimt, 4, 4})
// clang-format on
