// Plans the kernel that multiplies a 4-bit weight in fp32.
//
// The main loops round weights to the inputs' type. That cannot serve fp32 inputs, so there this
// kernel runs alone. With fp16 inputs it follows a main loop, reads the weight's largest scale, and
// ends at once unless that is outside fp16's range.
#pragma once

#include <optional>

#include "layout/four_bit.h"
#include "plan/gemm_problem.h"
#include "plan/plan.h"

namespace wavefit {

// What the plan depends on, beyond the GemmProblem.
struct Fp32Details {
  int64_t scale_elements = 0;  // of the weight, for each stored float that bounds its scales
  int addend_bytes = 0;        // of an element of a result that is added to, or else 0
};

constexpr int64_t scale_elements(int block_size, bool nested) {
  return int64_t{block_size} * (nested ? kNestedBlocks : 1);
}

struct Fp32Plan {
  Launch multiply;
  std::optional<Launch> find_scales;
  int64_t maxima_bytes = 0;  // its workspace has these, and then the next
  int64_t addend_bytes = 0;  // what the result held before the main loop added to it

  // Makes room after the main loop's workspace, and gives where that starts.
  int64_t reserve_in(Plan& plan) const;
};

// Nothing if the problem has no use for it.
std::optional<Fp32Plan> plan_fp32_gemm(const GemmProblem& problem, const Fp32Details& details,
                                       const Arch& arch);

}  // namespace wavefit
