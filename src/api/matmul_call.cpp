#include "api/matmul_call.h"
#include <vector>
#include "api/explain.h"
#include "api/matmul_checks.h"
#include "api/scaled_operands.h"
#include "backends/devices.h"
#include "tuning/plan_cache.h"

namespace wavefit {

namespace {

void check_ends(std::span<const int32_t> ends, int length) {
  int32_t before = 0;
  for (size_t group = 0; group < ends.size(); before = ends[group++]) {
    if (ends[group] >= before && ends[group] <= length) continue;
    refuse("offs[", group, "] is ", ends[group], ", but must be from ", before,
           group == 0 ? "" : " (the offset before it)", " to ", length,
           " (the length of the ragged axis)");
  }
}

}  // namespace

void MatmulCall::take_bias(const CheckedTensor& bias) {
  set_bias(operands_.matmul, bias);
  inputs_.back() = bias.footprint;
}

void MatmulCall::plan(wavefit_device device, const MatmulProblem& problem) {
  gpu_ = find_gpu(device);
  problem_ = problem;
  if (gpu_ != nullptr) plan_ = cached_plan<plan_matmul>(problem, gpu_->arch());
}

// A GPU's offsets are read only on request, since that waits for its stream.
void MatmulCall::check_offsets() const {
  const Matmul& matmul = operands_.matmul;
  if (matmul.ragged == Ragged::kNone || matmul.batches == 0) return;
  const auto groups = static_cast<size_t>(matmul.batches);
  if (gpu_ == nullptr) {
    check_ends({matmul.ends, groups}, matmul.ragged_length());
  } else if (is_switched_on("WAVEFIT_CHECK")) {
    std::vector<int32_t> ends(groups);
    if (gpu_->read_back(ends.data(), matmul.ends, 4 * groups, stream_))
      check_ends(ends, matmul.ragged_length());
  }
}

void MatmulCall::log() const {
  if (!logging_plans()) return;
  constexpr const char* kOps[] = {"gemm", "gemm4", "grouped", "scaled"};
  GemmProblem given = static_cast<const GemmProblem&>(problem_);
  if (operands_.weight) given = given.transposed();
  const int64_t sizes[] = {given.m, given.n, given.k};
  log_plan(kOps[static_cast<int>(problem_.op)], {sizes},
           given.type == FloatType::kFp32 ? int32_t{WAVEFIT_FP32} : dtype_of(given.mma_a.type),
           arch_of(gpu_), explain_matmul(problem_, arch_of(gpu_)));
}

}  // namespace wavefit
