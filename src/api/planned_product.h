// A product's plan on its device, whichever way it runs there.
#pragma once

#include <variant>

#include "api/tensors.h"
#include "backends/gpu.h"
#include "plan/panels.h"

namespace wavefit {

class PlannedProduct {
 public:
  PlannedProduct() = default;

  // A null `gpu` is the CPU.
  PlannedProduct(Gpu* gpu, const GemmProblem& problem);

  [[nodiscard]] const Plan& plan() const;

  // Prints the WAVEFIT_LOG line, if that is asked for.
  void log(const char* op) const;

  // `weight` is used if the problem is a 4-bit one. `workspace` is aligned, and as large as the
  // plan asks.
  void run(const ScaledProduct& product, const Weight4bit* weight, void* workspace,
           const Submission& submission) const;

 private:
  Gpu* gpu_ = nullptr;
  GemmProblem problem_;
  std::variant<GemmPlan, PanelPlan> plan_;
};

}  // namespace wavefit
