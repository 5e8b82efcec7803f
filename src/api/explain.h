// The WAVEFIT_LOG line.
#pragma once

#include "api/tensors.h"
#include "tuning/explanation.h"

namespace wavefit {

// Whether an environment variable is set to anything but "" or "0".
bool is_switched_on(const char* variable);

bool logging_plans();
void log_plan(const char* op, Shape shape, int32_t dtype, const Arch& arch,
              const Explanation& text);

}  // namespace wavefit
