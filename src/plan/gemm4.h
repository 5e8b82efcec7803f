// Plans the 4-bit GEMM.
#pragma once

#include <optional>

#include "layout/gemm4_tiles.h"
#include "plan/gemm_problem.h"
#include "plan/plan.h"

namespace wavefit {

// Kernels index N and K in 32 bits, and these keep every grid within a launch's limits.
inline constexpr int64_t kMaxGemm4Extent = int64_t{1} << 26;
inline constexpr int64_t kMaxGemm4Rows = (int64_t{1} << 31) - 1;
inline constexpr int64_t kMaxGemm4Outputs = int64_t{1} << 35;

struct Gemm4Problem {
  int64_t m;
  int n;
  int k;
  int block_size;
  FloatType type;
  bool transpose;
  bool batch_invariant;
  int extra_workgroup;      // 1 or -1 overrides Arch::resonates
  bool aligned_weight;      // the packed bytes start on 16
  bool vector_activations;  // rows of `a` are contiguous, do not overlap and start on 16 bytes
  int experts = 0;          // each with N rows, among which offsets divide the tokens

  bool operator==(const Gemm4Problem&) const = default;
};

enum class Gemm4Method : uint8_t { kSimt, kUntransposed, kMma, kRaggedMma, kWgmma, kPhased };

struct Gemm4Plan : Plan {
  Gemm4Method method = Gemm4Method::kSimt;
  bool has_extra_workgroup = false;
  int phases = 1;
  int tile_tokens = 1;
  TileSchedule schedule = {};   // only group_rows, unless the method uses tensor cores
  bool joins = false;           // the sums go through the workspace, to a second kernel
  std::optional<Launch> shift;  // first copies the activations there, after the sums
  int64_t sum_bytes = 0;

  [[nodiscard]] bool uses_wgmma() const { return method >= Gemm4Method::kWgmma; }
};

// Why the product goes to the main loops of the GEMM family, or null if it is for the kernels that
// plan_gemm4 chooses from.
const char* why_main_loops(const Gemm4Problem& problem, const Arch& arch);

// The problem of 4-bit experts with few tokens each, or nothing if the main loops take them. The
// packed bytes must start on 16, and the result be new and of the activations' type.
std::optional<Gemm4Problem> streamed_experts(const GemmProblem& grouped, int block_size,
                                             bool vector_activations, const Arch& arch);

Gemm4Plan plan_gemm4(const Gemm4Problem& problem, const Arch& arch);
Explanation explain_gemm4(const Gemm4Problem& problem, const Arch& arch);

}  // namespace wavefit
