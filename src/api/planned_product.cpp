#include "api/planned_product.h"

#include "api/explain.h"
#include "api/remembered.h"
#include "api/scaled_operands.h"
#include "backends/cpu/cpu.h"
#include "backends/devices.h"
#include "backends/launch_fp32_gemm.h"
#include "backends/launch_gemm.h"
#include "backends/launch_panels.h"

namespace wavefit {

Fp32Details fp32_details(const Product& product, const Weight4bit& weight) {
  return {scale_elements(1 << weight.block_shift, weight.nested()),
          product.accumulate ? size_of(product.out_type) : 0};
}

PlannedProduct::PlannedProduct(Gpu* gpu, const GemmProblem& problem, const Fp32Details& details)
    : gpu_(gpu), problem_(problem), details_(details) {
  if (gpu == nullptr) return;
  if (needs_panels(problem, gpu->arch())) {
    whole_ =
        static_cast<Plan&>(plan_.emplace<PanelPlan>(remembered<plan_panels>(problem, gpu->arch())));
  } else {
    whole_ =
        static_cast<Plan&>(plan_.emplace<GemmPlan>(remembered<plan_gemm>(problem, gpu->arch())));
  }
  fp32_ = plan_fp32_gemm(problem, details, gpu->arch());
  if (fp32_) fp32_offset_ = fp32_->reserve_in(whole_);
}

void PlannedProduct::log(const char* op) const {
  if (!logging_plans()) return;
  const GemmProblem given = problem_.four_bit ? problem_.transposed() : problem_;
  const int64_t sizes[] = {given.rows, given.columns, given.depth};
  log_plan(op, {sizes},
           given.type == FloatType::kFp32 ? int32_t{WAVEFIT_FP32} : dtype_of(given.left.type),
           arch_of(gpu_), explain_product(problem_, arch_of(gpu_), details_));
}

void PlannedProduct::run(const ScaledProduct& product, const Weight4bit* weight, void* workspace,
                         const Submission& submission) const {
  if (!problem_.four_bit) weight = nullptr;
  if (gpu_ == nullptr) return cpu::gemm(product, weight);
  std::optional<Fp32Launches> fp32;
  if (fp32_) {
    fp32.emplace(*gpu_, *fp32_, product, weight == nullptr ? Weight4bit{} : *weight,
                 workspace == nullptr ? nullptr : static_cast<char*>(workspace) + fp32_offset_,
                 submission);
    fp32->launch_before();
  }
  if (const auto* panels = std::get_if<PanelPlan>(&plan_)) {
    launch_panels(*gpu_, problem_, *panels, product, *weight, workspace, submission);
  } else {
    launch_gemm(*gpu_, problem_, std::get<GemmPlan>(plan_), product, weight, workspace, submission);
  }
  if (fp32) fp32->launch_after();
}

}  // namespace wavefit
