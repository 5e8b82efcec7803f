#include "plan/gemm_portable.h"

#include "core/refusal.h"

namespace wavefit {

GemmPlan plan_portable_gemm(const GemmProblem& /*problem*/, const Arch& arch) {
  fail(WAVEFIT_UNAVAILABLE, "this build has no dense GEMM kernel for ", arch.name);
}

void explain_portable_gemm(Explanation& /*text*/, const GemmProblem& /*problem*/,
                           const GemmPlan& /*plan*/, const Arch& /*arch*/) {}

}  // namespace wavefit
