// Plans the 4-bit GEMM.
#pragma once

#include <optional>

#include "ops/matmul/common/problem.h"
#include "ops/matmul/gemm4/config.h"
#include "tuning/tuning.h"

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
  int experts = 0;          // each has N rows, and offsets divide the tokens among them

  // The N of each weight of a merged launch. `n` is their sum or, if `gated`, that of one.
  std::array<int, kMaxMerged> merged = {};
  bool gated = false;

  [[nodiscard]] bool is_merged() const { return merged[0] > 0; }

  // How many tiles of so many rows hold the weights, of one alignment class.
  [[nodiscard]] int row_tiles(int tile_rows, int classes) const {
    if (!is_merged() || gated) return ceil_div(ceil_div(n, classes), tile_rows);
    int tiles = 0;
    for (const int rows : merged) tiles += ceil_div(rows, tile_rows);
    return tiles;
  }

  bool operator==(const Gemm4Problem&) const = default;
};

struct Gemm4Plan : Plan {
  Gemm4Method method = Gemm4Method::kSimt;
  bool has_extra_workgroup = false;
  int classes = 1;  // alignment classes
  int tile_tokens = 1;
  TileSchedule schedule = {};  // only tile_rows, unless the method uses tensor cores
  bool reduces = false;        // a second kernel reduces partials from the workspace
  int up_table = 0;            // see Merged

  [[nodiscard]] bool uses_wgmma() const { return method >= Gemm4Method::kWgmma; }
  [[nodiscard]] int tokens_held(int64_t m) const { return static_cast<int>(min(m, tile_tokens)); }
};

// Why a call of wavefit_gemm_4bit goes to the main loops, or null if these kernels take it.
const char* why_main_loops(const MatmulProblem& gemm, const Arch& arch);

// The problem as these kernels see it.
Gemm4Problem gemm4_problem(const MatmulProblem& gemm);

// That problem, or nothing if it is for the main loops.
std::optional<Gemm4Problem> small_m_problem(const MatmulProblem& gemm, const Arch& arch);

// Several GEMMs of one input as one launch, or nothing if these kernels cannot merge them.
std::optional<Gemm4Problem> merged_problem(std::span<const MatmulProblem> gemms, bool gated,
                                           const Arch& arch);

// For the tensor cores. Has no steps unless the chooser prefers one of these kernels' candidates.
Gemm4Plan search_gemm4(const Gemm4Problem& problem, const Arch& arch, Chooser& chooser);
Gemm4Plan plan_gemm4(const Gemm4Problem& problem, const Arch& arch);
Explanation explain_gemm4(const Gemm4Problem& problem, const Gemm4Plan& plan, const Arch& arch);

inline const char* tuning_op(const Gemm4Problem& problem) {
  return problem.experts > 0 ? "grouped" : "gemm4";
}
TuningKey tuning_key(const Gemm4Problem& problem, const Arch& arch);

}  // namespace wavefit
