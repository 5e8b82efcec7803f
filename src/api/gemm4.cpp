#include <array>
#include <optional>

#include "api/boundary.h"
#include "api/explain.h"
#include "api/planned_product.h"
#include "api/streamed_product.h"
#include "api/weight4.h"
#include "backends/devices.h"

namespace wavefit {
namespace {

// One call, checked and planned.
class Gemm4Call {
 public:
  Gemm4Call(const wavefit_tensor* a, const wavefit_weight_4bit* weight, const wavefit_tensor* bias,
            const wavefit_tensor* out, const wavefit_gemm_4bit_options* options)
      : options_(read_options(options)), weight_(check_weight4(weight)) {
    const CheckedTensor activations = checked(a, "a");  // first, since `out` usually follows it
    take_product(activations, checked(out, "out"));
    if (bias != nullptr) take_bias(checked(bias, "bias"));
    std::ranges::copy(weight_.footprints, inputs_.begin() + 2);
    Gpu* gpu = find_gpu(weight_.view.device);
    const Gemm4Problem problem = {
        .m = operands_.m,
        .n = operands_.n,
        .k = operands_.k,
        .block_size = weight_.view.block_size,
        .type = operands_.type,
        .transpose = operands_.transpose,
        .batch_invariant = options_.batch_invariant != 0,
        .extra_workgroup = options_.extra_workgroup,
        .aligned_weight = is_aligned(operands_.weight.packed, kChunkBytes),
        .vector_activations = has_vector_rows(operands_)};
    if (why_main_loops(problem, arch_of(gpu)) == nullptr) {
      streamed_.emplace(gpu, problem, operands_);
    } else {
      const Product product = operands_.as_product();
      main_loops_ = PlannedProduct(
          gpu, problem_of(product, {problem.batch_invariant, false}, operands_.weight.packed),
          fp32_details(product, operands_.weight));
    }
  }

  [[nodiscard]] size_t workspace_bytes() const { return plan().workspace_bytes; }

  void run() const {
    const CheckedWorkspace workspace = check_workspace(options_.workspace, plan());
    const Footprint written[] = {out_, workspace.footprint};
    require_all_apart(written, inputs_);
    const Submission submission = {options_.stream, inputs_, written};
    if (streamed_) return streamed_->run(workspace.data, submission);
    main_loops_.log("gemm4");
    main_loops_.run(operands_.as_product(), &operands_.weight, workspace.data, submission);
  }

 private:
  [[nodiscard]] const Plan& plan() const {
    return streamed_ ? streamed_->plan() : main_loops_.plan();
  }

  [[nodiscard]] CheckedTensor checked(const wavefit_tensor* tensor, const char* name) const {
    return check_tensor(tensor, name, weight_.view.device, "the weight");
  }

  void take_product(const CheckedTensor& a, const CheckedTensor& out) {
    const Shape stored = weight_.shape();
    if (stored.sizes.size() != 2) refuse("weight has shape ", stored, ", but must have two axes");
    const bool transpose = options_.untransposed == 0;
    const int64_t n = stored.sizes[transpose ? 0 : 1];
    const int64_t k = stored.sizes[transpose ? 1 : 0];
    if (a.shape.sizes.empty() || a.shape.sizes.back() != k) {
      refuse("a has shape ", a.shape, ", but its last size must be K = ", k,
             ", since the weight is ",
             transpose ? "[N, K] = " : "untransposed and [K, N] = ", stored);
    }
    const size_t leading = a.shape.sizes.size() - 1;
    std::array<int64_t, WAVEFIT_MAX_RANK> sizes{};
    std::ranges::copy(a.shape.sizes, sizes.begin());
    sizes[leading] = n;
    require_shape(out, {{sizes.data(), leading + 1}});
    const FloatType type = a.float_type();
    require_dtype(out, a.view.dtype, " like a");
    const int64_t m = element_count({a.shape.sizes.first(leading)});
    check_gemm4_sizes(m, n, k);
    if (options_.batch_invariant != 0 && m > kMaxProductExtent)
      refuse("M is ", m, ", but with batch_invariant the limit is 2^31 - 2^16");
    operands_ = {.a = as_matrix(a),
                 .weight = weight_.operand,
                 .bias = {},
                 .out = as_matrix(out),
                 .m = m,
                 .n = static_cast<int>(n),
                 .k = static_cast<int>(k),
                 .type = type,
                 .transpose = transpose};
    require_distinct_elements(out);
    inputs_[0] = a.footprint;
    out_ = out.footprint;
  }

  void take_bias(const CheckedTensor& bias) {
    if (bias.view.rank != 1 || bias.count != operands_.n) {
      refuse("bias has shape ", bias.shape, ", but must be [N] = [", operands_.n, "]");
    }
    operands_.bias = {bias.view.data, bias.view.strides[0], bias.float_type()};
    inputs_[1] = bias.footprint;
  }

  wavefit_gemm_4bit_options options_;
  CheckedWeight4 weight_;
  Gemm4Operands operands_{};
  std::array<Footprint, 7> inputs_{};  // a, the bias, then the weight's
  Footprint out_{};
  std::optional<StreamedProduct> streamed_;
  PlannedProduct main_loops_;  // in place of that
};

}  // namespace

void check_gemm4_sizes(int64_t m, int64_t n, int64_t k) {
  if (m < 0 || m > kMaxGemm4Rows) refuse("M is ", m, ", but must be from 0 to 2^31 - 1");
  if (n < 0 || n > kMaxGemm4Extent) refuse("N is ", n, ", but must be from 0 to 2^26");
  if (k < 0 || k > kMaxGemm4Extent) refuse("K is ", k, ", but must be from 0 to 2^26");
  if (m * n > kMaxGemm4Outputs)
    refuse("M x N is ", m, " x ", n, ", but the limit is 2^35 elements");
}

}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_gemm_4bit_workspace(const wavefit_tensor* a,
                                           const wavefit_weight_4bit* weight,
                                           const wavefit_tensor* bias, const wavefit_tensor* out,
                                           const wavefit_gemm_4bit_options* options,
                                           size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = Gemm4Call(a, weight, bias, out, options).workspace_bytes();
  });
}

wavefit_status wavefit_gemm_4bit(const wavefit_tensor* a, const wavefit_weight_4bit* weight,
                                 const wavefit_tensor* bias, const wavefit_tensor* out,
                                 const wavefit_gemm_4bit_options* options) {
  return guarded([&] { Gemm4Call(a, weight, bias, out, options).run(); });
}
