// With many tokens, rows are sorted by expert and go through grouped GEMMs. Nothing adds with
// atomics: each token gathers its own rows at the end.
#include "ops/fused/moe/layer.h"

#include "ops/fused/moe/few_tokens.h"

namespace wavefit::moe {
namespace {

class SortedRows {
 public:
  SortedRows(Steps& steps, const Layer& layer, int32_t* ends = nullptr)
      : steps_(steps),
        layer_(layer),
        rows_(layer.routing.slots()),
        ends_(ends != nullptr ? ends : steps.take<int32_t>(layer.routing.experts)),
        places_(steps.take<int32_t>(rows_)) {
    steps.sort({layer.routing, ends_, places_});
  }

  [[nodiscard]] const int32_t* places() const { return places_; }

  void* take(int length) { return steps_.take(int64_t{rows_} * length * size_of(layer_.type)); }

  // From [T, H].
  void scatter(const void* tokens, void* rows) const {
    scatter_bytes(tokens, rows, layer_.hidden() * size_of(layer_.type));
  }

  void sum(const void* rows, void* tokens, bool weighted) const {
    Routing routing = layer_.routing;
    if (!weighted) routing.weights = nullptr;
    const bool has_vectors = layer_.hidden() % Sum::kVector == 0 && is_aligned(tokens, 16);
    steps_.run(Sum{{routing.tokens, layer_.hidden(), has_vectors}, routing, places_, rows, tokens},
               layer_.type);
  }

  // Of the tokens, which `scratch` has room to hold as rows. Unless the GEMM can activate its
  // results, they go to the layer's `saved` or the workspace first.
  void activate_tokens(void* scratch, void* out) {
    const Experts& experts = layer_.up;
    const int inner = layer_.inner();
    ScaledMatmul matmul = of_tokens(experts, scratch);
    if (layer_.saved == nullptr && !experts.gate && matmul.n > 0 && matmul.k > 0 &&
        steps_.activated_gemm(operands_of(matmul, experts, true), layer_.activation, out,
                              layer_.batch_invariant))
      return;
    void* saved = layer_.saved != nullptr ? layer_.saved : take(experts.n);
    for (int i = 0; i < experts.parts(); ++i) {
      const Experts part = experts.part(i);
      matmul.n = part.n;
      matmul.out = columns_of(saved, experts, i);
      matmul.bias = part.bias;
      run(matmul, part, true);
    }
    const bool has_vectors = inner % Activate::kVector == 0 && is_aligned(saved, 16);
    steps_.run(
        Activate{{rows_, inner, has_vectors}, {layer_.activation, inner}, used_rows(), saved, out},
        layer_.type);
  }

  // out = rows x W^T + bias.
  void multiply(const void* rows, const Experts& experts, void* out) {
    run(rounds_for(experts) ? product(rounded(rows, experts), experts, out)
                            : product(rows, experts, out),
        experts, true);
  }

  // out = rows x W.
  void multiply_back(const void* rows, const Experts& experts, void* out) {
    for (int i = 0; i < experts.parts(); ++i) {
      const Experts part = experts.part(i);
      Matmul matmul = by_rows(rows, part.n, out, part.k);
      matmul.mma_a = columns_of(rows, experts, i);
      matmul.epilogue.accumulate = i > 0;
      run(matmul, part, false);
    }
  }

  // Each expert's outputs^T x inputs.
  void weight_gradient(const void* outputs, const void* inputs, const Experts& experts, int part,
                       const ExpertGradients& gradients) {
    if (gradients.weight.data == nullptr || experts.n == 0 || experts.k == 0) return;
    Matmul matmul = grouped(experts.part_n(), experts.k, rows_, Ragged::kK);
    matmul.mma_a = columns_of(outputs, experts, part).transposed();
    matmul.mma_b = matrix(inputs, experts.k).transposed();
    matmul.out = gradients.weight;
    matmul.out_type = gradients.type;
    steps_.gemm({matmul, {}});
  }

  void bias_gradient(const void* outputs, const float* row_weights, const Experts& experts,
                     float* out) const {
    if (out == nullptr) return;
    steps_.run(
        SumExperts{{layer_.routing.experts, experts.n, false}, ends_, row_weights, outputs, out},
        layer_.type);
  }

 private:
  static MatrixStack matrix(const void* rows, int length) {
    return {const_cast<void*>(rows), 0, length, 1};
  }

  // Of [rows, N], those that belong to one part of the weight.
  [[nodiscard]] MatrixStack columns_of(const void* rows, const Experts& experts, int part) const {
    MatrixStack columns = matrix(rows, experts.n);
    columns.advance(int64_t{part} * experts.part_n(), layer_.type);
    return columns;
  }

  static Matmul with_bias(Matmul matmul, const Experts& experts) {
    matmul.bias = experts.bias;
    matmul.bias_type = experts.bias_type;
    return matmul;
  }

  [[nodiscard]] const int32_t* used_rows() const { return ends_ + layer_.routing.experts - 1; }

  // The CPU multiplies fp32 inputs as they are.
  [[nodiscard]] bool is_mixed() const {
    return steps_.gpu() == nullptr && layer_.type == FloatType::kFp32;
  }
  [[nodiscard]] bool rounds_for(const Experts& experts) const {
    return experts.scale_kind != ScaleKind::kNone && experts.k > 0 && !is_mixed();
  }

  void scatter_bytes(const void* tokens, void* rows, int bytes) const {
    const bool has_vectors = bytes % Scatter::kVector == 0 && is_aligned(tokens, 16);
    steps_.run(
        Scatter{
            {layer_.routing.tokens, bytes, has_vectors}, tokens, rows, places_, layer_.routing.top},
        layer_.type);
  }

  [[nodiscard]] Matmul grouped(int m, int n, int k, Ragged ragged) const {
    Matmul matmul = {};
    matmul.ends = ends_;
    matmul.m = m;
    matmul.n = n;
    matmul.k = k;
    matmul.batches = layer_.routing.experts;
    matmul.type = matmul.out_type = layer_.type;
    matmul.ragged = ragged;
    return matmul;
  }

  [[nodiscard]] Matmul by_rows(const void* rows, int k, void* out, int n) const {
    Matmul matmul = grouped(rows_, n, k, Ragged::kM);
    matmul.mma_a = matrix(rows, k);
    matmul.out = matrix(out, n);
    return matmul;
  }

  // These three have all but their weight.
  [[nodiscard]] ScaledMatmul product(const void* rows, const Experts& experts, void* out) const {
    return with_bias(by_rows(rows, experts.k, out, experts.n), experts);
  }

  [[nodiscard]] ScaledMatmul product(const Rounded& rows, const Experts& experts, void* out) const {
    ScaledMatmul matmul = product(rows.values, experts, out);
    matmul.type = FloatType::kBf16;
    const MatrixStack scales = {rows.scales, 0, rows.row_scales, rows.row_scales > 1 ? 1 : 0};
    matmul.a_encoding = {scales, input_type(experts.encoding.type), 0, false};
    return matmul;
  }

  Rounded rounded(const void* rows, const Experts& experts) {
    if (!steps_.rounds_at_once(rows, layer_.type, experts))
      return steps_.round(rows, rows_, layer_.type, experts);
    const Rounded own = {steps_.take<uint8_t>(int64_t{rows_} * experts.k),
                         steps_.take<float>(rows_), 1};
    steps_.round_at_once({rows, own.values, own.scales, used_rows(), nullptr, 1, experts.k, {}},
                         rows_, layer_.type, experts);
    return own;
  }

  ScaledMatmul of_tokens(const Experts& experts, void* scratch) {
    if (!rounds_for(experts)) {
      scatter(layer_.x, scratch);
      return product(scratch, experts, nullptr);
    }
    if (steps_.rounds_at_once(layer_.x, layer_.type, experts)) {
      const Rounded rows = {static_cast<uint8_t*>(scratch), steps_.take<float>(rows_), 1};
      steps_.round_at_once(
          {layer_.x, rows.values, rows.scales, nullptr, places_, layer_.routing.top, experts.k, {}},
          layer_.routing.tokens, layer_.type, experts);
      return product(rows, experts, nullptr);
    }
    const Rounded tokens = steps_.round(layer_.x, layer_.routing.tokens, layer_.type, experts);
    const Rounded rows = {static_cast<uint8_t*>(scratch),
                          steps_.take<float>(int64_t{rows_} * tokens.row_scales),
                          tokens.row_scales};
    scatter_bytes(tokens.values, rows.values, experts.k);
    scatter_bytes(tokens.scales, rows.scales, 4 * rows.row_scales);
    return product(rows, experts, nullptr);
  }

  static MatmulOperands operands_of(const ScaledMatmul& matmul, const Experts& experts,
                                    bool transpose) {
    MatmulOperands operands = {matmul, {}};
    if (experts.quantized) {
      operands.take_weight(*experts.quantized, transpose);
    } else {
      operands.matmul.mma_b = transpose ? experts.values : experts.values.transposed();
      operands.matmul.b_encoding = experts.encoding;
      operands.matmul.scale_kind = experts.scale_kind;
    }
    return operands;
  }

  void run(const ScaledMatmul& matmul, const Experts& experts, bool transpose) {
    if (matmul.m == 0 || matmul.n == 0) return;
    if (matmul.k == 0) return steps_.gemm({matmul, {}}, layer_.batch_invariant);
    MatmulOperands operands = operands_of(matmul, experts, transpose);
    if (!is_mixed() || experts.quantized) return steps_.gemm(operands, layer_.batch_invariant);
    static constexpr float kOne = 1;
    operands.matmul.a_encoding.scales = {const_cast<float*>(&kOne), 0, 0, 0};
    steps_.mixed_gemm(operands.matmul.transposed(), experts.type);
  }

  Steps& steps_;
  const Layer& layer_;
  int rows_;
  int32_t* ends_;
  int32_t* places_;
};

// Adds no rows.
void write_zeros(Steps& steps, void* out, int rows, int columns, FloatType type) {
  if (out != nullptr) steps.run(Sum{{rows, columns, false}, {}, nullptr, nullptr, out}, type);
}

}  // namespace

void forward(Steps& steps, const Layer& layer, void* out) {
  const Routing& routing = layer.routing;
  if (routing.experts == 0 || routing.slots() == 0)
    return write_zeros(steps, out, routing.tokens, layer.hidden(), layer.type);
  if (!steps.bounds() && forward_few_tokens(steps, layer, out)) return;

  SortedRows sorted(steps, layer);
  void* wide = sorted.take(layer.hidden());
  void* hidden = sorted.take(layer.inner());
  sorted.activate_tokens(wide, hidden);
  sorted.multiply(hidden, layer.down, wide);
  sorted.sum(wide, out, true);
}

// One buffer of [rows, H] holds in turn the result's gradient, the tokens, and their gradient.
void backward(Steps& steps, const Layer& layer, const Gradients& gradients) {
  const Routing& routing = layer.routing;
  if (routing.experts == 0) {
    write_zeros(steps, gradients.weights, routing.tokens, routing.top, FloatType::kFp32);
    return write_zeros(steps, gradients.x, routing.tokens, layer.hidden(), layer.type);
  }
  const DownOperands& kept = gradients.down_operands;
  SortedRows sorted(steps, layer, kept.ends);
  void* wide = sorted.take(layer.hidden());
  void* grad_rows = kept.ends != nullptr ? kept.outputs : wide;
  void* hidden = kept.ends != nullptr ? kept.inputs : sorted.take(layer.inner());
  void* grad_saved = sorted.take(layer.up.n);
  auto* row_weights = steps.take<float>(routing.slots());

  sorted.scatter(gradients.out, grad_rows);
  sorted.multiply_back(grad_rows, layer.down, hidden);
  const bool dots_bias = gradients.weights != nullptr && layer.down.bias.data != nullptr;
  const int width = dots_bias ? layer.hidden() : 0;
  const bool has_vectors = (layer.inner() | width) % ActivateBackward::kVector == 0 &&
                           is_aligned(layer.saved, 16) && is_aligned(gradients.out, 16);
  steps.run(ActivateBackward{{routing.slots(), max(layer.inner(), width), has_vectors},
                             {layer.activation, layer.inner()},
                             routing,
                             sorted.places(),
                             layer.saved,
                             hidden,
                             grad_saved,
                             row_weights,
                             gradients.weights,
                             gradients.out,
                             layer.down.bias,
                             layer.down.bias_type,
                             width},
            layer.type);
  sorted.weight_gradient(grad_rows, hidden, layer.down, 0, gradients.down);
  sorted.bias_gradient(grad_rows, row_weights, layer.down, gradients.down.bias);

  if (gradients.up.weight.data != nullptr || gradients.gate.weight.data != nullptr)
    sorted.scatter(layer.x, wide);
  sorted.weight_gradient(grad_saved, wide, layer.up, 0, gradients.gate);
  sorted.weight_gradient(grad_saved, wide, layer.up, layer.up.parts() - 1, gradients.up);
  sorted.bias_gradient(grad_saved, nullptr, layer.up, gradients.up.bias);
  if (gradients.x == nullptr) return;
  sorted.multiply_back(grad_saved, layer.up, wide);
  sorted.sum(wide, gradients.x, false);
}

}  // namespace wavefit::moe
