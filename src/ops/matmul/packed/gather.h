// Act-order on a GPU. The other kernels see only the packed columns: a first kernel gathers the
// activations' columns into that order or, for `a @ w`, a last one gathers the result's out of it.
// The first also gives the small-M kernels aligned activations.
#pragma once

#include "backends/gpu.h"
#include "ops/matmul/packed/config.h"
#include "ops/matmul/packed/plan.h"

namespace wavefit {

// With one step, or none if the problem needs none.
Plan plan_gather(const MatmulProblem& problem, const Arch& arch);

// No less than its workspace at this M or a smaller one.
int64_t gather_bound(const MatmulProblem& problem);

// The problem that is left for the other kernels.
MatmulProblem gathered_problem(const MatmulProblem& problem, const Plan& plan);

void explain_gather(Explanation& text, const MatmulProblem& problem, const Plan& plan);

class Gather {
 public:
  Gather(const Plan& plan, const MatmulProblem& problem, const Matmul& matmul,
         const PackedWeight& weight, void* workspace);

  // What is left for the other kernels.
  [[nodiscard]] const Matmul& matmul() const { return matmul_; }

  // Does nothing unless the plan's step has this role.
  void launch(Gpu& gpu, Role role, const Submission& submission) const;

 private:
  const Plan& plan_;
  Matmul matmul_;
  GatherParams params_;
};

}  // namespace wavefit
