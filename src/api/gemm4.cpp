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
    Matmul& matmul = operands_.matmul =
        linear_matmul(a, weight_.shape(), options_.untransposed == 0);
    matmul.out = linear_result(a, matmul.n, out);
    matmul.epilogue = epilogue_of(options_);
    if (options_.batch_invariant != 0 && matmul.m > kMaxExtent)
      refuse("M is ", matmul.m, ", but with batch_invariant the limit is 2^31 - 2^16");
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
