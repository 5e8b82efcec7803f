// The dense product with a weight that may be 8-bit, or preshuffled.
#include "api/boundary.h"
#include "api/planned_product.h"
#include "api/products.h"
#include "api/scaled_operands.h"
#include "backends/devices.h"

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

// Joins all axes but the last into rows.
MatrixStack as_rows(const CheckedTensor& tensor) {
  const Matrix matrix = as_matrix(tensor);
  return {matrix.data, 0, matrix.row_stride, matrix.column_stride};
}

// One call, checked and planned.
class ScaledCall {
 public:
  ScaledCall(const ScaledArguments& arguments, const wavefit_scaled_gemm_options* options)
      : options_(read_options(options)) {
    const wavefit_device device = required(arguments.a, "a").device;
    const CheckedTensor a = check_tensor(arguments.a, "a", device, "a");
    const CheckedWeight weight = check_weight(arguments.weight, device, "a");
    if (weight.view.rank != 2)
      refuse("the weight has shape ", weight.shape(), ", but outside a grouped product is [N, K]");
    if (a.view.rank == 0 || a.shape.sizes.back() != weight.depth()) {
      refuse("a has shape ", a.shape, ", but must end in K = ", weight.depth(),
             ", since the weight has shape ", weight.shape());
    }
    const size_t last = a.shape.sizes.size() - 1;
    const ProductSizes sizes = {element_count({a.shape.sizes.first(last)}), weight.lines(),
                                weight.depth()};
    check_product_sizes(sizes);
    product_ = sized_product(sizes, widened_type(a.view.dtype, "a"));
    product_.left = as_rows(a);
    const auto [scale_a, scale_b] =
        take_scaled_operands(product_, a, weight, arguments.scale_a, arguments.scale_b);
    inputs_ = {a.footprint, weight.footprint, scale_a, scale_b};

    const CheckedTensor out = check_tensor(arguments.out, "out", device, "a");
    auto shape = std::to_array(a.view.sizes);
    shape[last] = sizes.n;
    require_shape(out, {{shape.data(), last + 1}});
    require_distinct_elements(out);
    product_.out = as_rows(out);
    product_.out_type = out.float_type();
    product_.accumulate = options_.accumulate != 0;
    out_ = out.footprint;
    if (arguments.bias != nullptr) take_bias(check_tensor(arguments.bias, "bias", device, "a"));
    planned_ = {find_gpu(device), problem_of(product_, wishes_of(options_))};
  }

  [[nodiscard]] size_t workspace_bytes() const { return planned_.plan().workspace_bytes; }

  void run() const {
    const CheckedWorkspace workspace = check_workspace(options_.workspace, planned_.plan());
    const Footprint written[] = {out_, workspace.footprint};
    require_all_apart(written, inputs_);
    planned_.log("scaled");
    planned_.run(product_, nullptr, workspace.data, {options_.stream, inputs_, written});
  }

 private:
  void take_bias(const CheckedTensor& bias) {
    const int64_t n = product_.columns;
    require_shape(bias, {{&n, 1}});
    product_.bias = {bias.view.data, 0, 0, stride_from_end(bias, -1)};
    product_.bias_type = bias.float_type();
    inputs_.back() = bias.footprint;
  }

  wavefit_scaled_gemm_options options_;
  ScaledProduct product_;
  std::array<Footprint, 5> inputs_{};
  Footprint out_{};
  PlannedProduct planned_;
};

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_scaled_gemm_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_scaled_gemm_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        ScaledCall({a, weight, scale_a, scale_b, bias, out}, options).workspace_bytes();
  });
}

wavefit_status wavefit_scaled_gemm(const wavefit_tensor* a, const wavefit_scaled_weight* weight,
                                   const wavefit_tensor* scale_a, const wavefit_tensor* scale_b,
                                   const wavefit_tensor* bias, const wavefit_tensor* out,
                                   const wavefit_scaled_gemm_options* options) {
  return guarded([&] { ScaledCall({a, weight, scale_a, scale_b, bias, out}, options).run(); });
}
