// The steps that an expert layer is made of, on a GPU or the CPU.
//
// A layer goes through its steps twice. The first time nothing runs, and they only add up the
// workspace: the buffers that they take, and after those what the largest GEMM needs.
#pragma once

#include "ops/fused/moe/layer.h"
#include "ops/fused/moe/round_params.h"
#include "ops/fused/moe/row_tasks.h"
#include "ops/matmul/route.h"

namespace wavefit::moe {

// Some rows of an 8-bit GEMM's A.
struct Rounded {
  uint8_t* values;
  float* scales;
  int row_scales;
};

class Steps {
 public:
  // A null `gpu` is the CPU. With `bounds`, the workspace is enough for fewer tokens too.
  static Steps measuring(Gpu* gpu, bool bounds) { return {gpu, bounds}; }
  [[nodiscard]] int64_t workspace_bytes() const;

  // The same steps again, to run them.
  [[nodiscard]] Steps running(void* workspace, const Submission& submission) const;

  [[nodiscard]] Gpu* gpu() const { return gpu_; }
  [[nodiscard]] bool runs() const { return runs_; }
  [[nodiscard]] bool bounds() const { return bounds_; }

  void* take(int64_t bytes);
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take(count * int64_t{sizeof(T)}));
  }

  template <class Params>
  void launch(const Launch& launch, const Params& params) const {
    if (runs_) gpu_->launch(launch, params, submission_);
  }

  void sort(const SortParams& params) const;

  template <class Task>
  void run(const Task& task, FloatType type) const;

  // Contiguous rows, in the type and with the scales that suit `experts`.
  Rounded round(const void* rows, int count, FloatType type, const Experts& experts);

  // The same in one pass, if a kernel has that. `given` lacks only its format.
  [[nodiscard]] bool rounds_at_once(const void* rows, FloatType type, const Experts& experts) const;
  void round_at_once(RoundParams given, int count, FloatType type, const Experts& experts) const;

  void gemm(const MatmulOperands& operands, bool batch_invariant = false);

  // The same with `activation` in the epilogue, whose results go to the contiguous rows of `out`.
  // If no kernel has that, it does nothing.
  bool activated_gemm(MatmulOperands operands, const Activation& activation, void* out,
                      bool batch_invariant);

  // On the CPU, fp32 activations as mma_b times a narrower weight.
  void mixed_gemm(const ScaledMatmul& matmul, FloatType weight_type) const;

 private:
  Steps(Gpu* gpu, bool bounds);

  void gemm(const MatmulProblem& problem, const MatmulPlan& plan, const MatmulOperands& operands);

  Gpu* gpu_;
  bool bounds_;
  bool runs_ = false;
  char* buffers_;
  int64_t taken_ = 0;
  char* gemm_workspace_ = nullptr;
  int64_t gemm_bytes_ = 0;
  Submission submission_ = {};
};

// Inputs want the precision of e4m3, whichever type of its family the weight has.
constexpr ElementType input_type(ElementType weight) {
  if (weight == ElementType::kInt8) return weight;
  return is_fnuz(weight) ? ElementType::kE4m3fnuz : ElementType::kE4m3fn;
}

}  // namespace wavefit::moe
