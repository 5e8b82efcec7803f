// A product's plan on its device, whichever way it runs there.
#pragma once

#include <variant>

#include "api/tensors.h"
#include "backends/gpu.h"
#include "plan/panels.h"

namespace wavefit {

Fp32Details fp32_details(const Product& product, const Weight4bit& weight);

class PlannedProduct {
 public:
  PlannedProduct() = default;

  // A null `gpu` is the CPU.
  PlannedProduct(Gpu* gpu, const GemmProblem& problem, const Fp32Details& details = {});

  [[nodiscard]] const Plan& plan() const { return whole_; }

  // Prints the WAVEFIT_LOG line, if that is asked for.
  void log(const char* op) const;

  // `weight` is used if the problem is a 4-bit one. `workspace` is aligned, and as large as the
  // plan asks.
  void run(const ScaledProduct& product, const Weight4bit* weight, void* workspace,
           const Submission& submission) const;

 private:
  Gpu* gpu_ = nullptr;
  GemmProblem problem_;
  Fp32Details details_;
  std::variant<GemmPlan, PanelPlan> plan_;
  std::optional<Fp32Plan> fp32_;
  int64_t fp32_offset_ = 0;  // in the workspace
  Plan whole_;
};

}  // namespace wavefit
