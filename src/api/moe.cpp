// A whole expert layer, forward and backward.
#include <cmath>
#include <functional>

#include "api/matmul_checks.h"
#include "api/scaled_operands.h"
#include "api/weight4.h"
#include "api/workspace_query.h"
#include "backends/devices.h"
#include "ops/fused/moe/steps.h"

namespace wavefit {
namespace {

struct LayerArguments {
  const wavefit_tensor* x;
  const wavefit_tensor* indices;
  const wavefit_tensor* weights;
  const wavefit_experts* up;
  const wavefit_experts* down;
};

Activation activation_of(const wavefit_moe_options& options) {
  const int32_t code =
      options.activation == WAVEFIT_NO_ACTIVATION ? WAVEFIT_SWIGLU : options.activation;
  if (code < WAVEFIT_SWIGLU || code > WAVEFIT_RELU2)
    refuse("activation is ", code, ", but must be a wavefit_activation");
  for (const auto& [value, name] :
       {std::pair(options.alpha, "alpha"), std::pair(options.limit, "limit")}) {
    if (value != 0 && code != WAVEFIT_CLAMPED_SWIGLU)
      refuse(name, " is ", value, ", but only the clamped SwiGLU takes one");
    if (!(value >= 0)) refuse(name, " is ", value, ", but must be positive");
  }
  if (std::isinf(options.alpha)) refuse("alpha is infinite, but must be finite");
  if (options.interleaved != 0 && code == WAVEFIT_RELU2)
    refuse("interleaved is set, but squared ReLU has no gate");
  return {static_cast<ActivationKind>(code - WAVEFIT_SWIGLU), options.interleaved != 0,
          options.alpha == 0 ? 1.702F : options.alpha, options.limit == 0 ? 7.0F : options.limit};
}

// One call, checked and measured. `View` gives each operand as it is, or else a placeholder.
template <class View>
class MoeCall {
 public:
  MoeCall(const LayerArguments& given, const wavefit_moe_options& options, View& view)
      : options_(options), view_(view), device_(required(given.x, "x").device) {
    const CheckedTensor x = input(given.x, "x");
    if (x.view.rank != 2) refuse("x has shape ", x.shape, ", but must be [T, H]");
    layer_.x = x.view.data;
    layer_.type = x.float_type();
    layer_.activation = activation_of(options);
    layer_.batch_invariant = options.batch_invariant != 0;
    dtype_ = x.view.dtype;
    tokens_ = x.view.sizes[0];
    const Sizes down = take_experts(layer_.down, given.down, "down");
    const Sizes up = take_experts(layer_.up, given.up, "up");
    if (down[1] != x.view.sizes[1])
      refuse("down has shape ", Shape{down}, ", but must be [E, ", x.view.sizes[1],
             ", I], since x has shape ", x.shape);
    if (layer_.down.gate) refuse("down has a gate, but only up takes one");
    if (layer_.up.gate && !layer_.activation.is_gated())
      refuse("gate is given, but squared ReLU has none");
    if (layer_.up.gate && layer_.activation.interleaved)
      refuse("interleaved is set, but gate is given apart from up");
    const bool has_both = layer_.activation.is_gated() && !layer_.up.gate;
    const Sizes wanted = {down[0], down[2] * (has_both ? 2 : 1), down[1]};
    if (up != wanted)
      refuse("up has shape ", Shape{up}, ", but must have shape ", Shape{wanted},
             ", since down has shape ", Shape{down});
    take_routing(given, down[0]);
    gpu_ = find_gpu(device_);
  }

  MoeCall& forward(const wavefit_tensor* out, const wavefit_tensor* saved) {
    void* result = like_x(output(out, "out"));
    if (saved != nullptr) take_saved(output(saved, "saved"));
    pass_ = [result](moe::Steps& steps, const moe::Layer& layer) {
      moe::forward(steps, layer, result);
    };
    return *this;
  }

  MoeCall& backward(const wavefit_tensor* saved, const wavefit_tensor* grad_out,
                    const wavefit_moe_gradients& wanted) {
    take_saved(input(saved, "saved"));
    moe::Gradients gradients = {};
    gradients.out = like_x(input(grad_out, "grad_out"));
    if (wanted.x != nullptr) gradients.x = like_x(output(wanted.x, "the gradient of x"));
    gradients.weights =
        floats(wanted.weights, "the gradient of weights", tokens_, layer_.routing.top);
    gradients.up = expert_gradients(layer_.up, wanted.up, wanted.up_bias,
                                    {"up", "the gradient of up", "the gradient of up's bias"});
    gradients.down =
        expert_gradients(layer_.down, wanted.down, wanted.down_bias,
                         {"down", "the gradient of down", "the gradient of down's bias"});
    if (wanted.gate != nullptr && !layer_.up.gate)
      refuse("the gradient of gate is wanted, but up has no gate apart");
    gradients.gate =
        expert_gradients(layer_.up, wanted.gate, nullptr, {"up", "the gradient of gate", ""});
    gradients.down_operands = down_operands(wanted);
    pass_ = [gradients](moe::Steps& steps, const moe::Layer& layer) {
      moe::backward(steps, layer, gradients);
    };
    return *this;
  }

  [[nodiscard]] size_t workspace_bytes() const { return measured(false).workspace_bytes(); }
  [[nodiscard]] size_t workspace_bound() const { return measured(true).workspace_bytes(); }

  void run() {
    const moe::Steps sizes = measured(false);
    const CheckedWorkspace workspace = check_workspace(options_.workspace, sizes.workspace_bytes());
    written_.push_back(workspace.footprint);
    require_all_apart(written_, read_);
    moe::Steps steps = sizes.running(workspace.data, {options_.stream, read_, written_});
    pass_(steps, layer_);
  }

 private:
  using Sizes = std::array<int64_t, 3>;

  [[nodiscard]] moe::Steps measured(bool bounds) const {
    moe::Steps steps = moe::Steps::measuring(gpu_, bounds);
    pass_(steps, layer_);
    return steps;
  }

  CheckedTensor strided(const wavefit_tensor* tensor, const char* name,
                        std::vector<Footprint>& footprints) {
    const CheckedTensor checked = check_tensor(view_(tensor), name, device_, "x");
    footprints.push_back(checked.footprint);
    return checked;
  }
  CheckedTensor input(const wavefit_tensor* tensor, const char* name) {
    return contiguous(strided(tensor, name, read_));
  }
  CheckedTensor output(const wavefit_tensor* tensor, const char* name) {
    return contiguous(strided(tensor, name, written_));
  }
  static CheckedTensor contiguous(const CheckedTensor& tensor) {
    require_contiguous(tensor);
    return tensor;
  }

  static void* matrix(const CheckedTensor& tensor, int64_t rows, int64_t columns, int32_t dtype,
                      const char* why) {
    const int64_t sizes[] = {rows, columns};
    require_dtype(tensor, dtype, why);
    require_shape(tensor, {sizes});
    return tensor.view.data;
  }
  [[nodiscard]] void* like_x(const CheckedTensor& tensor) const {
    return matrix(tensor, tokens_, layer_.hidden(), dtype_, " like x");
  }
  float* floats(const wavefit_tensor* tensor, const char* name, int64_t rows, int64_t columns) {
    if (tensor == nullptr) return nullptr;
    return static_cast<float*>(matrix(output(tensor, name), rows, columns, WAVEFIT_FP32, ""));
  }
  void take_saved(const CheckedTensor& saved) {
    layer_.saved = matrix(saved, layer_.routing.slots(), layer_.up.n, dtype_, " like x");
  }

  void take_routing(const LayerArguments& given, int64_t experts) {
    const CheckedTensor indices = input(given.indices, "indices");
    const CheckedTensor weights = input(given.weights, "weights");
    if (indices.view.rank != 2 || indices.view.sizes[0] != tokens_)
      refuse("indices has shape ", indices.shape, ", but must be [", tokens_, ", top]");
    if (indices.view.dtype != WAVEFIT_INT32 && indices.view.dtype != WAVEFIT_INT64)
      fail(WAVEFIT_INVALID_TYPE, "indices is ", dtype_name(indices.view.dtype),
           ", but must be int32 or int64");
    require_shape(weights, indices.shape);
    constexpr int64_t kMaxSlots = 1 << 30;
    if (max(indices.count, max(tokens_, indices.view.sizes[1])) > kMaxSlots)
      refuse("indices has shape ", indices.shape, ", but the limit is 2^30 elements");
    check_matmul_sizes({indices.count, max(layer_.up.n, layer_.hidden()), layer_.inner()});
    layer_.routing = {indices.view.data,         weights.view.data,
                      static_cast<int>(tokens_), static_cast<int>(indices.view.sizes[1]),
                      static_cast<int>(experts), indices.view.dtype == WAVEFIT_INT64,
                      weights.float_type()};
  }

  Sizes take_experts(moe::Experts& experts, const wavefit_experts* pointer, const char* name) {
    const wavefit_experts given = read_sized(pointer, name);
    try {
      if ((given.quantized == nullptr) == (given.values == nullptr))
        refuse("exactly one of quantized and values must be given");
      const Sizes sizes =
          given.quantized != nullptr ? take_quantized(experts, given) : take_values(experts, given);
      if (experts.scale_kind == ScaleKind::kNone && given.scale != nullptr)
        refuse("a scale is given, but only FP8 and int8 values take one");
      if (given.gate != nullptr) take_gate(experts, given, sizes);
      if (given.bias != nullptr) {
        const CheckedTensor bias = strided(given.bias, "the bias", read_);
        const int64_t outputs[] = {sizes[0], experts.n};
        require_shape(bias, {outputs});
        experts.bias = {bias.view.data, stride_from_end(bias, -2), 0, stride_from_end(bias, -1)};
        experts.bias_type = bias.float_type();
      }
      return sizes;
    } catch (const StatusError& error) {
      fail(error.status(), name, ": ", error.what());
    }
  }

  void take_gate(moe::Experts& experts, const wavefit_experts& given, const Sizes& sizes) {
    if (experts.quantized || experts.scale_kind != ScaleKind::kNone || experts.encoding.preshuffled)
      refuse("gate is given, but a quantised or preshuffled weight must hold its own");
    const CheckedTensor gate = strided(given.gate, "gate", read_);
    require_dtype(gate, given.values->tensor.dtype, " like the other rows");
    require_shape(gate, {sizes});
    experts.gate = as_stack(gate);
    experts.n *= 2;
  }

  static Sizes take_sizes(moe::Experts& experts, Shape shape) {
    constexpr int64_t kMaxLength = 1 << 28;
    if (shape.sizes.size() != 3)
      refuse("the weight has shape ", shape, ", but must have three axes");
    const Sizes sizes = {shape.sizes[0], shape.sizes[1], shape.sizes[2]};
    check_group_count(sizes[0]);
    if (max(sizes[1], sizes[2]) > kMaxLength)
      refuse("the weight has shape ", shape, ", but the limit for N and K is 2^28");
    experts.n = static_cast<int>(sizes[1]);
    experts.k = static_cast<int>(sizes[2]);
    return sizes;
  }

  Sizes take_quantized(moe::Experts& experts, const wavefit_experts& given) {
    const CheckedWeight4 weight = check_weight4(view_(given.quantized));
    if (weight.view.device.type != device_.type || weight.view.device.index != device_.index)
      refuse("the weight is on another device than x");
    experts.quantized = weight.operand;
    read_.insert(read_.end(), weight.footprints.begin(), weight.footprints.end());
    return take_sizes(experts, weight.shape());
  }

  Sizes take_values(moe::Experts& experts, const wavefit_experts& given) {
    const wavefit_scaled_weight values = read_sized(view_(given.values), "the weight");
    const bool is_mixed = layer_.type == FloatType::kFp32 && find_gpu(device_) == nullptr;
    if (is_mixed && values.tensor.dtype == WAVEFIT_FP32 && values.layout == WAVEFIT_PLAIN) {
      const CheckedTensor weight = check_tensor(&values.tensor, "the weight", device_, "x");
      const Sizes sizes = take_sizes(experts, weight.shape);
      read_.push_back(weight.footprint);
      experts.values = as_stack(weight);
      experts.type = FloatType::kFp32;
      return sizes;
    }
    const CheckedWeight weight = check_weight(&values, device_, "x");
    const Sizes sizes = take_sizes(experts, weight.shape());
    read_.push_back(weight.footprint);
    experts.values = weight.stack;
    experts.encoding = {{}, weight.type, 0, weight.preshuffled};
    if (size_of(weight.type) == 2) {
      experts.type = float_type(weight.view.dtype, "the weight");
      if (experts.type != layer_.type && !is_mixed)
        fail(WAVEFIT_INVALID_TYPE, "the weight is ", name_of(weight.type), ", but must be ",
             dtype_name(dtype_), " like x");
      return sizes;
    }
    if (given.scale == nullptr)
      refuse("the scale is missing, but ", name_of(weight.type), " values need one");
    experts.scale_kind =
        take_weight_scales(experts.encoding, weight, strided(given.scale, "the scale", read_));
    return sizes;
  }

  moe::ExpertGradients expert_gradients(const moe::Experts& experts, const wavefit_tensor* weight,
                                        const wavefit_tensor* bias,
                                        std::array<const char*, 3> names) {
    if (experts.scale_kind != ScaleKind::kNone || experts.encoding.preshuffled)
      refuse(names[0],
             " is 8-bit or preshuffled, but the backward pass needs its plain 16-bit values");
    moe::ExpertGradients gradients;
    gradients.bias = floats(bias, names[2], layer_.routing.experts, experts.n);
    if (weight == nullptr) return gradients;
    if (layer_.type == FloatType::kFp32 && gpu_ != nullptr)
      fail(WAVEFIT_INVALID_TYPE, "x is fp32, but on a GPU ", names[1], " needs bf16 or fp16");
    const CheckedTensor tensor = strided(weight, names[1], written_);
    const Sizes sizes = {layer_.routing.experts, experts.part_n(), experts.k};
    require_shape(tensor, {sizes});
    require_distinct_elements(tensor);
    check_matmul_sizes({experts.n, experts.k, layer_.routing.slots(), sizes[0], Ragged::kK});
    gradients.weight = as_stack(tensor);
    gradients.type = tensor.float_type();
    return gradients;
  }

  moe::DownOperands down_operands(const wavefit_moe_gradients& wanted) {
    if (wanted.down_outputs == nullptr && wanted.down_inputs == nullptr &&
        wanted.offsets == nullptr)
      return {};
    const auto rows = [&](const wavefit_tensor* tensor, const char* name, int length) {
      return matrix(output(tensor, name), layer_.routing.slots(), length, dtype_, " like x");
    };
    const CheckedTensor offsets = output(wanted.offsets, "offsets");
    const int64_t experts[] = {layer_.routing.experts};
    require_dtype(offsets, WAVEFIT_INT32, "");
    require_shape(offsets, {experts});
    return {rows(wanted.down_outputs, "down_outputs", layer_.hidden()),
            rows(wanted.down_inputs, "down_inputs", layer_.inner()),
            static_cast<int32_t*>(offsets.view.data)};
  }

  wavefit_moe_options options_;
  View& view_;
  wavefit_device device_;
  int32_t dtype_ = 0;
  int64_t tokens_ = 0;
  moe::Layer layer_ = {};
  std::vector<Footprint> read_;
  std::vector<Footprint> written_;
  Gpu* gpu_ = nullptr;
  std::function<void(moe::Steps&, const moe::Layer&)> pass_;
};

}  // namespace
}  // namespace wavefit

using namespace wavefit;

wavefit_status wavefit_moe_workspace(const wavefit_tensor* x, const wavefit_tensor* indices,
                                     const wavefit_tensor* weights, const wavefit_experts* up,
                                     const wavefit_experts* down, const wavefit_tensor* saved,
                                     const wavefit_tensor* out, const wavefit_moe_options* options,
                                     size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return MoeCall({x, indices, weights, up, down}, read_options(options), shaped)
        .forward(out, saved);
  });
}

wavefit_status wavefit_moe(const wavefit_tensor* x, const wavefit_tensor* indices,
                           const wavefit_tensor* weights, const wavefit_experts* up,
                           const wavefit_experts* down, const wavefit_tensor* saved,
                           const wavefit_tensor* out, const wavefit_moe_options* options) {
  return guarded([&] {
    std::identity as_given;
    MoeCall({x, indices, weights, up, down}, read_options(options), as_given)
        .forward(out, saved)
        .run();
  });
}

wavefit_status wavefit_moe_backward_workspace(
    const wavefit_tensor* x, const wavefit_tensor* indices, const wavefit_tensor* weights,
    const wavefit_experts* up, const wavefit_experts* down, const wavefit_tensor* saved,
    const wavefit_tensor* grad_out, const wavefit_moe_gradients* gradients,
    const wavefit_moe_options* options, size_t* bytes) {
  return query_workspace(bytes, [&](Placeholders& shaped) {
    return MoeCall({x, indices, weights, up, down}, read_options(options), shaped)
        .backward(saved, grad_out, read_sized(gradients, "gradients"));
  });
}

wavefit_status wavefit_moe_backward(const wavefit_tensor* x, const wavefit_tensor* indices,
                                    const wavefit_tensor* weights, const wavefit_experts* up,
                                    const wavefit_experts* down, const wavefit_tensor* saved,
                                    const wavefit_tensor* grad_out,
                                    const wavefit_moe_gradients* gradients,
                                    const wavefit_moe_options* options) {
  return guarded([&] {
    std::identity as_given;
    MoeCall({x, indices, weights, up, down}, read_options(options), as_given)
        .backward(saved, grad_out, read_sized(gradients, "gradients"))
        .run();
  });
}
