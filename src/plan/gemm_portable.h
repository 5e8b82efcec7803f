// Plans the main loop that sm_80 and AMD's GPUs share.
#pragma once

#include "layout/portable_gemm.h"
#include "plan/gemm.h"

namespace wavefit {

// Takes any problem that has an output.
GemmPlan plan_portable_gemm(const GemmProblem& problem, const Arch& arch, Chooser& chooser);

// Refuses a kernel that is not one of this loop's.
PortableShape portable_shape_of(std::string_view kernel, const Arch& arch);

// Adds what is particular to this loop. `problem` is as the loop sees it.
void explain_portable_gemm(Explanation& text, const GemmProblem& problem, const GemmPlan& plan,
                           const Arch& arch);

}  // namespace wavefit
