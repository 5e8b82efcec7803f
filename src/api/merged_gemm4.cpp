// Several 4-bit GEMMs of one input.
#include "ops/fused/merged_gemm4.h"

#include <functional>

#include "api/explain.h"
#include "api/matmul_checks.h"
#include "api/weight4.h"
#include "api/workspace_query.h"
#include "backends/devices.h"

namespace wavefit {
namespace {

static_assert(WAVEFIT_MAX_MERGED == kMaxMerged);

struct MergedArguments {
  const wavefit_tensor* a;
  size_t count;
  const wavefit_weight_4bit* const* weights;
  const wavefit_tensor* const* biases;
  const wavefit_tensor* out;
};

// One call, checked and planned. `view` gives each operand as it is, or else a placeholder.
class MergedCall {
 public:
  template <class View>
  MergedCall(const MergedArguments& given, const wavefit_merged_gemm_options& options, View&& view)
      : options_(options), device_(required(given.a, "a").device) {
    if (options.activation != WAVEFIT_NO_ACTIVATION && options.activation != WAVEFIT_SWIGLU)
      refuse("activation is ", options.activation, ", but must be a wavefit_activation");
    merged_.gated = options.activation == WAVEFIT_SWIGLU;
    if (merged_.gated && given.count != 2)
      refuse("there are ", given.count, " weights, but SwiGLU takes two: gate and up");
    if (given.count < 1 || given.count > kMaxMerged)
      refuse("there are ", given.count, " weights, but there must be from 1 to ", kMaxMerged);
    required(given.weights, "weights");
    const CheckedTensor a = check_tensor(view(given.a), "a", device_, "a");
    read_.push_back(a.footprint);
    for (size_t i = 0; i < given.count; ++i) {
      try {
        take_gemm(a, check_weight4(view(given.weights[i])),
                  given.biases == nullptr ? nullptr : view(given.biases[i]));
      } catch (const StatusError& error) {
        fail(error.status(), "entry ", i, ": ", error.what());
      }
    }
    take_out(a, check_tensor(view(given.out), "out", device_, "a"));
    gpu_ = find_gpu(device_);
    plan_ = plan_merged(merged_, gpu_);
  }

  [[nodiscard]] size_t workspace_bytes() const { return plan_.workspace_bytes; }
  [[nodiscard]] size_t workspace_bound() const { return wavefit::workspace_bound(merged_, gpu_); }

  void run() const {
    const CheckedWorkspace workspace = check_workspace(options_.workspace, plan_.workspace_bytes);
    const Footprint written[] = {out_, workspace.footprint};
    require_all_apart(written, read_);
    if (logging_plans() && plan_.is_one_launch()) {
      const Matmul& first = merged_.gemms[0].matmul;
      const int64_t sizes[] = {first.n, columns_, first.k};
      log_plan("merged_gemm4", {sizes}, dtype_, gpu_->arch(), explain_merged(plan_, gpu_->arch()));
    }
    run_merged(gpu_, merged_, plan_, workspace.data, {options_.stream, read_, written});
  }

 private:
  void take_gemm(const CheckedTensor& a, const CheckedWeight4& weight, const wavefit_tensor* bias) {
    check_tensor(&a.view, "a", weight.view.device, "the weight");
    MatmulOperands& gemm = merged_.gemms.emplace_back();
    gemm.matmul = linear_matmul(a, weight.shape(), true);
    if (merged_.gated && merged_.gemms.size() == 2 && gemm.matmul.n != merged_.gemms[0].matmul.m)
      refuse("up has N = ", gemm.matmul.n, ", but gate has ", merged_.gemms[0].matmul.m);
    if (bias != nullptr) {
      const CheckedTensor checked = check_tensor(bias, "bias", device_, "a");
      set_bias(gemm.matmul, checked);
      read_.push_back(checked.footprint);
    }
    gemm.take_weight(weight.operand, true);
    read_.insert(read_.end(), weight.footprints.begin(), weight.footprints.end());
  }

  void take_out(const CheckedTensor& a, const CheckedTensor& out) {
    for (const MatmulOperands& gemm : merged_.gemms) columns_ += gemm.matmul.m;
    if (merged_.gated) columns_ /= 2;
    MatrixStack rows = linear_result(a, columns_, out).transposed();
    for (MatmulOperands& gemm : merged_.gemms) {
      gemm.matmul.out = rows;
      if (!merged_.gated) rows.advance(rows.index(0, gemm.matmul.m, 0), gemm.matmul.type);
    }
    out_ = out.footprint;
    dtype_ = a.view.dtype;
  }

  wavefit_merged_gemm_options options_;
  wavefit_device device_;
  int32_t dtype_ = 0;
  int64_t columns_ = 0;
  MergedGemm4 merged_{};
  std::vector<Footprint> read_;
  Footprint out_{};
  Gpu* gpu_ = nullptr;
  MergedPlan plan_;
};

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_merged_gemm_4bit_workspace(const wavefit_tensor* a, size_t count,
                                                  const wavefit_weight_4bit* const* weights,
                                                  const wavefit_tensor* const* biases,
                                                  const wavefit_tensor* out,
                                                  const wavefit_merged_gemm_options* options,
                                                  size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return MergedCall({a, count, weights, biases, out}, read_options(options), shaped);
  });
}

wavefit_status wavefit_merged_gemm_4bit(const wavefit_tensor* a, size_t count,
                                        const wavefit_weight_4bit* const* weights,
                                        const wavefit_tensor* const* biases,
                                        const wavefit_tensor* out,
                                        const wavefit_merged_gemm_options* options) {
  return guarded([&] {
    MergedCall({a, count, weights, biases, out}, read_options(options), std::identity()).run();
  });
}
