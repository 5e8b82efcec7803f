// A plan in words. It is made only when someone asks.
#pragma once

#include <string>
#include <vector>
#include "backends/plan.h"

namespace wavefit {

struct Explanation {
  Launch main;  // with no kernel if there is none
  int64_t workspace_bytes = 0;
  std::string kernel;
  std::vector<wavefit_parameter> parameters;
  std::vector<std::string> reasons;
};

// Starts an explanation with what is true of every operation.
Explanation outline(const Plan& plan, const Arch& arch, const char* op);

}  // namespace wavefit
