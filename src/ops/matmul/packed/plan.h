// Plans the small-M GEMM for packed weights.
#pragma once

#include "ops/matmul/common/plan.h"
#include "ops/matmul/packed/config.h"

namespace wavefit {

struct PackedProblem {
  int m;
  std::array<int, kMaxMerged> n;  // of each weight; with SwiGLU, only of gate
  int k;
  int batches;
  FloatType type;
  PackedFormat format;
  bool ragged;  // offsets divide the tokens among the batches
  bool gated;
  bool has_codebook;  // so `format` only says 4 bits

  bool operator==(const PackedProblem&) const = default;
};

enum class PackedMethod : uint8_t { kSimt, kMma, kWave };

struct PackedPlan : Plan {
  GemmSchedule schedule = {};
  int slices = 1;
  int pairs = 1;
  PackedStageMap stage = {};
  int warp_bytes = 0;
  bool gated = false;
  PackedMethod method = PackedMethod::kSimt;
};

// The problem as these kernels see it.
PackedProblem packed_problem(const MatmulProblem& gemm);

// Whether these kernels should take it, once its activations are as they need them.
bool has_small_m(const MatmulProblem& gemm, const Arch& arch);

// That problem, or nothing if it is not for them.
std::optional<PackedProblem> small_packed_problem(const MatmulProblem& gemm, const Arch& arch);

// Several GEMMs of one input as one launch, or nothing if they cannot be merged.
std::optional<PackedProblem> merged_packed_problem(std::span<const MatmulProblem> gemms, bool gated,
                                                   const Arch& arch);

// Whether the kernels can load eight activations at once, anywhere along K.
inline bool has_whole_octets(const MatmulProblem& gemm) {
  return gemm.vector_activations && gemm.mma_b.aligned && gemm.k % packed::kOctet == 0;
}

// Has no steps unless the chooser prefers one of these kernels' candidates.
PackedPlan search_packed(const PackedProblem& problem, const Arch& arch, Chooser& chooser);
PackedPlan plan_packed(const PackedProblem& problem, const Arch& arch);
Explanation explain_packed(const PackedPlan& plan, const Arch& arch);

inline const char* tuning_op(const PackedProblem& problem) {
  return problem.ragged || problem.batches > 1 ? "grouped" : "gemm4";
}
TuningKey tuning_key(const PackedProblem& problem, const Arch& arch);

}  // namespace wavefit
