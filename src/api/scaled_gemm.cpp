// The dense GEMM with a weight that may be 8-bit, or preshuffled.
#include "api/boundary.h"
#include "api/matmul_call.h"
#include "api/matmul_checks.h"
#include "api/quantized_input.h"
#include "api/scaled_operands.h"
#include "api/workspace_query.h"

namespace wavefit {
namespace {

struct ScaledArguments {
  const wavefit_tensor* a;
  const wavefit_scaled_weight* weight;
  const wavefit_tensor* scale_a;
  const wavefit_tensor* scale_b;
  const wavefit_tensor* bias;
  const wavefit_tensor* out;
};

// One call, checked and planned.
class ScaledCall : public MatmulCall {
 public:
  ScaledCall(const ScaledArguments& arguments, const wavefit_scaled_gemm_options& options)
      : MatmulCall(options), options_(options) {
    const wavefit_device device = required(arguments.a, "a").device;
    const CheckedTensor a = check_tensor(arguments.a, "a", device, "a");
    const CheckedWeight weight = check_weight(arguments.weight, device, "a");
    if (weight.view.rank != 2)
      refuse("the weight has shape ", weight.shape(), ", but outside a grouped GEMM is [N, K]");
    if (a.view.rank == 0 || a.shape.sizes.back() != weight.k()) {
      refuse("a has shape ", a.shape, ", but must end in K = ", weight.k(),
             ", since the weight has shape ", weight.shape());
    }
    const size_t last = a.shape.sizes.size() - 1;
    const MatmulSizes sizes = {element_count({a.shape.sizes.first(last)}), weight.n(), weight.k()};
    check_matmul_sizes(sizes);
    matmul_ = sized_matmul(sizes, widened_type(a.view.dtype, "a"));
    matmul_.mma_a = as_rows(a);
    const auto [scale_a, scale_b] =
        take_scaled_operands(matmul_, a, weight, arguments.scale_a, arguments.scale_b);
    inputs_ = {a.footprint, weight.footprint, scale_a, scale_b};

    const CheckedTensor out = check_tensor(arguments.out, "out", device, "a");
    auto shape = std::to_array(a.view.sizes);
    shape[last] = sizes.n;
    require_shape(out, {{shape.data(), last + 1}});
    require_distinct_elements(out);
    matmul_.out = as_rows(out);
    matmul_.out_type = out.float_type();
    matmul_.epilogue = epilogue_of(options_);
    out_ = out.footprint;
    if (arguments.bias != nullptr) take_bias(check_tensor(arguments.bias, "bias", device, "a"));
    plan(device, operands_.problem(MatmulOp::kScaled, gemm_options(options_)));
  }

 private:
  wavefit_scaled_gemm_options options_;
  ScaledMatmul& matmul_ = operands_.matmul;
};

auto gemm_8bit(const Gemm8Arguments& arguments, const wavefit_scaled_gemm_options* options) {
  return Gemm8Call(arguments, read_options(options),
                   [](const Gemm8Arguments& given, const QuantizedInput& input) {
                     return ScaledCall({&input.a, given.weight, &input.scales, given.scale_b,
                                        given.bias, given.out},
                                       input.gemm_options);
                   });
}

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_scaled_gemm_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_scaled_gemm_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return ScaledCall(
        {shaped(a), shaped(weight), shaped(scale_a), shaped(scale_b), shaped(bias), shaped(out)},
        read_options(options));
  });
}

wavefit_status wavefit_scaled_gemm(const wavefit_tensor* a, const wavefit_scaled_weight* weight,
                                   const wavefit_tensor* scale_a, const wavefit_tensor* scale_b,
                                   const wavefit_tensor* bias, const wavefit_tensor* out,
                                   const wavefit_scaled_gemm_options* options) {
  return guarded(
      [&] { ScaledCall({a, weight, scale_a, scale_b, bias, out}, read_options(options)).run(); });
}

wavefit_status wavefit_gemm_8bit_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_scaled_gemm_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return gemm_8bit({shaped(a), shaped(weight), shaped(scale_a), shaped(scale_b), nullptr,
                      shaped(bias), shaped(out)},
                     options);
  });
}

wavefit_status wavefit_gemm_8bit(const wavefit_tensor* a, const wavefit_scaled_weight* weight,
                                 const wavefit_tensor* scale_a, const wavefit_tensor* scale_b,
                                 const wavefit_tensor* bias, const wavefit_tensor* out,
                                 const wavefit_scaled_gemm_options* options) {
  return guarded(
      [&] { gemm_8bit({a, weight, scale_a, scale_b, nullptr, bias, out}, options).run(); });
}
