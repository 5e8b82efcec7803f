// A whole expert layer, forward and backward.
#pragma once

#include <optional>

#include "backends/gpu.h"
#include "ops/common/activation.h"
#include "ops/fused/moe/routing.h"
#include "ops/matmul/common/matmul.h"

namespace wavefit::moe {

// A weight of [E, N, K], and its bias.
struct Experts {
  int n = 0;
  int k = 0;
  std::optional<QuantizedWeight> quantized;
  MatrixStack values = {};  // otherwise
  Encoding encoding = {};
  FloatType type = FloatType::kBf16;  // of values that are not 8-bit
  ScaleKind scale_kind = ScaleKind::kNone;
  MatrixStack bias = {};  // [E, 1, N]; null data if there is none
  FloatType bias_type = FloatType::kFp32;
  std::optional<MatrixStack> gate;  // the first N / 2 rows, if `values` has only the rest

  // The tensors that hold the rows, each as a weight of its own.
  [[nodiscard]] int parts() const { return gate ? 2 : 1; }
  [[nodiscard]] int part_n() const { return n / parts(); }
  [[nodiscard]] Experts part(int index) const {
    if (!gate) return *this;
    Experts own = *this;
    own.n = part_n();
    own.gate.reset();
    if (index == 0) own.values = *gate;
    if (index == 1 && bias.data != nullptr) own.bias.advance(own.n * bias.column_stride, bias_type);
    return own;
  }

  // Any other layout gets that of int4.
  [[nodiscard]] PackedFormat packed_format() const {
    return quantized && quantized->packed ? quantized->packed->format : PackedFormat();
  }
};

struct Layer {
  const void* x;  // contiguous [T, H], as are `out` and the gradients of both
  FloatType type;
  Routing routing;
  Experts up;
  Experts down;
  Activation activation;
  bool batch_invariant;
  void* saved;  // contiguous [T * top, N of up]: what the first GEMM gives. Null if it is not kept

  [[nodiscard]] int hidden() const { return down.n; }
  [[nodiscard]] int inner() const { return down.k; }
};

// Each has null data if it is not wanted.
struct ExpertGradients {
  MatrixStack weight = {};
  FloatType type = FloatType::kFp32;
  float* bias = nullptr;  // contiguous [E, N]
};

// The operands of the grouped GEMM that gives down's gradient. They are null if they are not
// wanted.
struct DownOperands {
  void* outputs = nullptr;
  void* inputs = nullptr;
  int32_t* ends = nullptr;
};

struct Gradients {
  const void* out;  // given
  void* x;
  float* weights;
  ExpertGradients up;
  ExpertGradients down;
  ExpertGradients gate;  // which has no bias of its own
  DownOperands down_operands;
};

class Steps;

void forward(Steps& steps, const Layer& layer, void* out);
void backward(Steps& steps, const Layer& layer, const Gradients& gradients);

}  // namespace wavefit::moe
