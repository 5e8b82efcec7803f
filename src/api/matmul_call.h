// What the calls of one GEMM do once their operands are checked.
#pragma once

#include "api/tensors.h"
#include "ops/matmul/route.h"

namespace wavefit {

class MatmulCall {
 public:
  [[nodiscard]] size_t workspace_bytes() const { return plan_.workspace_bytes; }
  [[nodiscard]] size_t workspace_bound() const {
    return gpu_ == nullptr ? 0 : wavefit::workspace_bound(problem_, gpu_->arch());
  }

  void run() const {
    run_each(1, [&](int64_t /*index*/) -> const MatmulOperands& { return operands_; });
  }

 protected:
  template <class Options>
  explicit MatmulCall(const Options& options)
      : stream_(options.stream), workspace_(options.workspace) {}

  void take_bias(const CheckedTensor& bias);

  void plan(wavefit_device device, const MatmulProblem& problem);

  // Runs the plan on `count` sets of operands, which `at` gives.
  template <class At>
  void run_each(int64_t count, const At& at) const {
    const CheckedWorkspace workspace = check_workspace(workspace_, plan_.workspace_bytes);
    const Footprint written[] = {out_, workspace.footprint};
    require_all_apart(written, inputs_);
    check_offsets();
    log();
    for (int64_t index = 0; index < count; ++index)
      run_matmul(gpu_, problem_, plan_, at(index), workspace.data, {stream_, inputs_, written});
  }

  MatmulOperands operands_;
  std::array<Footprint, 8> inputs_{};
  Footprint out_{};

 private:
  void check_offsets() const;
  void log() const;

  void* stream_;
  wavefit_buffer workspace_;
  Gpu* gpu_ = nullptr;
  MatmulProblem problem_;
  MatmulPlan plan_;
};

}  // namespace wavefit
