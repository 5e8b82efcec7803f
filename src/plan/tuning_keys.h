// The one place where a problem becomes a key, for a table's lookup and for the tuner alike.
#pragma once

#include "plan/gemm4.h"
#include "plan/gemm_problem.h"
#include "plan/permutation.h"
#include "plan/tuning_table.h"

namespace wavefit {

const char* tuning_op(const GemmProblem& problem);
inline const char* tuning_op(const Gemm4Problem& problem) {
  return problem.experts > 0 ? "grouped" : "gemm4";
}
inline const char* tuning_op(const Permutation& /*problem*/) { return "transpose"; }

// A key has no shape if rows for shapes do not apply. They were timed for plain calls, so a list,
// batch_invariant and always_check take none.
TuningKey tuning_key(const GemmProblem& problem, const Arch& arch);
TuningKey tuning_key(const Gemm4Problem& problem, const Arch& arch);
TuningKey tuning_key(const Permutation& problem, const Arch& arch);

}  // namespace wavefit
