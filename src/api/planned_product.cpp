#include "api/planned_product.h"

#include "api/explain.h"
#include "api/remembered.h"
#include "api/scaled_operands.h"
#include "backends/cpu/cpu.h"
#include "backends/devices.h"
#include "backends/launch_gemm.h"
#include "backends/launch_panels.h"

namespace wavefit {

PlannedProduct::PlannedProduct(Gpu* gpu, const GemmProblem& problem)
    : gpu_(gpu), problem_(problem) {
  if (gpu == nullptr) return;
  if (needs_panels(problem, gpu->arch())) {
    plan_ = remembered<plan_panels>(problem, gpu->arch());
  } else {
    plan_ = remembered<plan_gemm>(problem, gpu->arch());
  }
}

const Plan& PlannedProduct::plan() const {
  if (const auto* panels = std::get_if<PanelPlan>(&plan_)) return *panels;
  return std::get<GemmPlan>(plan_);
}

void PlannedProduct::log(const char* op) const {
  if (!logging_plans()) return;
  const GemmProblem given = problem_.four_bit ? problem_.transposed() : problem_;
  const int64_t sizes[] = {given.rows, given.columns, given.depth};
  log_plan(op, {sizes}, dtype_of(given.left.type), arch_of(gpu_),
           explain_product(problem_, arch_of(gpu_)));
}

void PlannedProduct::run(const ScaledProduct& product, const Weight4bit* weight, void* workspace,
                         const Submission& submission) const {
  if (!problem_.four_bit) weight = nullptr;
  if (gpu_ == nullptr) {
    cpu::gemm(product, weight);
  } else if (const auto* panels = std::get_if<PanelPlan>(&plan_)) {
    launch_panels(*gpu_, problem_, *panels, product, *weight, workspace, submission);
  } else {
    launch_gemm(*gpu_, problem_, std::get<GemmPlan>(plan_), product, weight, workspace, submission);
  }
}

}  // namespace wavefit
