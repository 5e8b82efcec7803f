// Plans the main loop that sm_80 and AMD's GPUs share.
#pragma once

#include "ops/matmul/common/plan.h"
#include "ops/matmul/portable/config.h"
#include "ops/matmul/portable/cost.h"

namespace wavefit {

// The schedule and launch of this loop or the scaled one. `problem` is after swap_ab.
GemmPlan portable_plan(const char* kernel, const GemmProblem& problem, const PortableTile& tile,
                       const PortableEstimate& estimate, const Arch& arch);

// Takes any problem that portable_loop_takes() and that has an output. Has no steps unless the
// chooser prefers one of this loop's candidates.
GemmPlan plan_portable_gemm(const GemmProblem& problem, const Arch& arch, Chooser& chooser);

// Refuses a kernel that is not one of this loop's.
PortableShape portable_shape_of(std::string_view kernel, const Arch& arch);

// Adds this loop's parameters and reasons. `problem` is after swap_ab.
void explain_portable_gemm(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                           const Arch& arch);

}  // namespace wavefit
