// Plans and launches the small-M 8-bit kernel.
#pragma once

#include <optional>

#include "backends/gpu.h"
#include "ops/matmul/common/problem.h"
#include "tuning/explanation.h"

namespace wavefit {

struct Gemm8Plan : Plan {
  int prefetch_bytes = 0;
};

// Nothing if the problem is for the main loops.
std::optional<Gemm8Plan> plan_gemm8(const MatmulProblem& problem, const Arch& arch);
Explanation explain_gemm8(const Gemm8Plan& plan, const Arch& arch);

// `matmul` is in the caller's order.
void launch_gemm8(Gpu& gpu, const Gemm8Plan& plan, const ScaledMatmul& matmul,
                  const Submission& submission);

}  // namespace wavefit
