#include <array>

#include "api/boundary.h"
#include "api/matmul_call.h"
#include "api/matmul_checks.h"
#include "api/weight4.h"
#include "api/workspace_query.h"

namespace wavefit {
namespace {

// One call, checked and planned.
class Gemm4Call : public MatmulCall {
 public:
  Gemm4Call(const wavefit_tensor* a, const wavefit_weight_4bit* weight, const wavefit_tensor* bias,
            const wavefit_tensor* out, const wavefit_gemm_4bit_options& options)
      : MatmulCall(options), options_(options), weight_(check_weight4(weight)) {
    const CheckedTensor activations = checked(a, "a");  // first, since `out` usually follows it
    take_operands(activations, checked(out, "out"));
    if (bias != nullptr) take_bias(checked(bias, "bias"));
    std::ranges::copy(weight_.footprints, inputs_.begin() + 1);
    operands_.take_weight(weight_.operand, options.untransposed == 0);
    MatmulProblem problem = operands_.problem(MatmulOp::kGemm4, {options.batch_invariant != 0});
    problem.extra_workgroup = options.extra_workgroup;
    plan(weight_.view.device, problem);
  }

 private:
  [[nodiscard]] CheckedTensor checked(const wavefit_tensor* tensor, const char* name) const {
    return check_tensor(tensor, name, weight_.view.device, "the weight");
  }

  void take_operands(const CheckedTensor& a, const CheckedTensor& out) {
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
    if (options_.batch_invariant != 0 && m > kMaxExtent)
      refuse("M is ", m, ", but with batch_invariant the limit is 2^31 - 2^16");
    Matmul& matmul = operands_.matmul = sized_matmul({m, n, k}, type);
    matmul.mma_a = as_rows(a);
    matmul.epilogue = epilogue_of(options_);
    matmul.out = as_rows(out);
    require_distinct_elements(out);
    inputs_[0] = a.footprint;
    out_ = out.footprint;
  }

  wavefit_gemm_4bit_options options_;
  CheckedWeight4 weight_;
};

}  // namespace

}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_gemm_4bit_workspace(const wavefit_tensor* a,
                                           const wavefit_weight_4bit* weight,
                                           const wavefit_tensor* bias, const wavefit_tensor* out,
                                           const wavefit_gemm_4bit_options* options,
                                           size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return Gemm4Call(shaped(a), shaped(weight), shaped(bias), shaped(out), read_options(options));
  });
}

wavefit_status wavefit_gemm_4bit(const wavefit_tensor* a, const wavefit_weight_4bit* weight,
                                 const wavefit_tensor* bias, const wavefit_tensor* out,
                                 const wavefit_gemm_4bit_options* options) {
  return guarded([&] { Gemm4Call(a, weight, bias, out, read_options(options)).run(); });
}
