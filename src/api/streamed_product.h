// A 4-bit product that the streaming kernels take, planned on its device.
#pragma once

#include <optional>

#include "backends/launch_four_bit.h"
#include "plan/gemm_problem.h"

namespace wavefit {

// Whether the rows of `a` are contiguous, do not overlap and start on 16 bytes.
bool has_vector_rows(const Gemm4Operands& operands);

class StreamedProduct {
 public:
  // A null `gpu` is the CPU.
  StreamedProduct(Gpu* gpu, const Gemm4Problem& problem, const Gemm4Operands& operands,
                  const Gemm4Experts& experts = {});

  // Of 4-bit experts, or nothing if the main loops must take them.
  static std::optional<StreamedProduct> of_experts(Gpu* gpu, const GemmProblem& problem,
                                                   const Product& product,
                                                   const Weight4bit& weight);

  [[nodiscard]] const Plan& plan() const { return plan_; }

  // Also prints the WAVEFIT_LOG line, if that is asked for.
  void run(void* workspace, const Submission& submission) const;

 private:
  Gpu* gpu_;
  Gemm4Problem problem_;
  Gemm4Operands operands_;
  Gemm4Experts experts_;
  Gemm4Plan plan_;
};

}  // namespace wavefit
