// Plans for people: the WAVEFIT_LOG line, and the checks that wavefit_plan_create shares with
// calls.
#pragma once

#include "api/tensors.h"
#include "plan/gemm4.h"

namespace wavefit {

// Whether an environment variable is set to anything but "" or "0".
bool is_switched_on(const char* variable);

bool logging_plans();
void log_plan(const char* op, Shape shape, int32_t dtype, const Arch& arch,
              const Explanation& text);

// Refuses sizes past the GEMM's limits.
void check_gemm4_sizes(int64_t m, int64_t n, int64_t k);

}  // namespace wavefit
