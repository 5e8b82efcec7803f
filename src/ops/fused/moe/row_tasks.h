// What an expert layer does to rows between its GEMMs, for the kernels and the CPU.
//
// A task's run() takes `Width` elements of a row from `column` on. If it has a finish(), that gets
// the sum of what run() gave for the whole row. All matrices are contiguous, and of type T.
#pragma once

#include "core/matrix.h"
#include "ops/common/activation.h"
#include "ops/fused/moe/routing.h"

namespace wavefit::moe {

template <class T, int Width>
struct Elements {
  T at[Width];
};

// Words, because a compiler would move a struct of narrow elements one at a time.
template <int Bytes>
struct alignas(min(Bytes, 16)) Bits {
  using Word =
      std::conditional_t<Bytes == 1, uint8_t, std::conditional_t<Bytes == 2, uint16_t, uint32_t>>;
  Word words[Bytes / sizeof(Word)];
};

template <class Access, class T, int Width>
WF_HOST_DEVICE Elements<float, Width> load_floats(const void* data, int64_t index) {
  const auto stored = bit_cast<Elements<T, Width>>(
      Access::template load<Bits<sizeof(T) * Width>>(static_cast<const T*>(data) + index));
  Elements<float, Width> values;
  WF_UNROLL
  for (int i = 0; i < Width; ++i) values.at[i] = widened<Access>(stored.at[i]);
  return values;
}

template <class Access, class T, int Width>
WF_HOST_DEVICE void store_floats(void* data, int64_t index, const Elements<float, Width>& values) {
  Elements<T, Width> rounded;
  WF_UNROLL
  for (int i = 0; i < Width; ++i) rounded.at[i] = Access::template round_to<T>(values.at[i]);
  Access::store(static_cast<T*>(data) + index, bit_cast<Bits<sizeof(T) * Width>>(rounded));
}

struct RowTask {
  static constexpr int kThreads = 256;
  static constexpr int kVector = 8;

  int rows;
  int columns;
  bool has_vectors;  // every row starts on 16 bytes, and is whole vectors
};

// Copies each token's bytes to the rows of its slots.
struct Scatter : RowTask {
  static constexpr int kVector = 16;

  const void* tokens;
  void* out;
  const int32_t* places;
  int top;

  template <class Access, class T, int Width>
  WF_HOST_DEVICE void run(int token, int column) const {
    const auto bits = Access::template load<Bits<Width>>(static_cast<const char*>(tokens) +
                                                         int64_t{token} * columns + column);
    WF_UNROLL_BY(4)
    for (int slot = token * top; slot < (token + 1) * top; ++slot) {
      const int64_t place = Access::template load<int32_t>(places + slot);
      if (place >= 0) Access::store(static_cast<char*>(out) + place * columns + column, bits);
    }
  }
};

// Adds the rows of each token's slots, in the slots' order. Unless they are sorted, slot i has row
// i.
template <bool Sorted>
struct SumOf : RowTask {
  Routing routing;        // its weights may be null, for ones
  const int32_t* places;  // if they are sorted
  const void* from;
  void* out;

  template <class Access, class T, int Width>
  WF_HOST_DEVICE void run(int token, int column) const {
    // Many tokens need few registers, and few tokens need few round trips to memory.
    constexpr int kTogether = Sorted || sizeof(T) > 2 ? 4 : 8;
    Elements<float, Width> sums = {};
    WF_NO_UNROLL
    for (int first = 0; first < routing.top; first += kTogether) {
      const auto slot_of = [&](int j) {
        return token * routing.top + min(first + j, routing.top - 1);
      };
      // No branch lies between the loads. A slot with no expert reads a row that may hold anything.
      int places_or_experts[kTogether];
      Elements<float, Width> values[kTogether];
      WF_UNROLL
      for (int j = 0; j < kTogether; ++j) {
        places_or_experts[j] = Sorted ? Access::template load<int32_t>(places + slot_of(j))
                                      : routing.expert<Access>(slot_of(j));
        const int64_t row = Sorted ? max(places_or_experts[j], 0) : slot_of(j);
        values[j] = load_floats<Access, T, Width>(from, row * columns + column);
      }
      float weights[kTogether];
      load_weights<Access>(weights, slot_of);
      WF_UNROLL
      for (int i = 0; i < kTogether * Width; ++i) {
        const int j = i / Width;
        const bool counts = first + j < routing.top && places_or_experts[j] >= 0;
        sums.at[i % Width] += counts ? weights[j] * values[j].at[i % Width] : 0.0F;
      }
    }
    store_floats<Access, T>(out, int64_t{token} * columns + column, sums);
  }

  // Behind one branch on their type, so that no load waits for another.
  template <class Access, int Count, class SlotOf>
  WF_HOST_DEVICE void load_weights(float (&weights)[Count], const SlotOf& slot_of) const {
    const auto load_as = [&]<class W>(W) {
      WF_UNROLL
      for (int j = 0; j < Count; ++j)
        weights[j] = load_floats<Access, W, 1>(routing.weights, slot_of(j)).at[0];
    };
    WF_UNROLL
    for (float& weight : weights) weight = 1;
    if (routing.weights == nullptr) return;
    if (routing.weight_type == FloatType::kFp32) return load_as(Fp32());
    routing.weight_type == FloatType::kBf16 ? load_as(Bf16()) : load_as(Fp16());
  }
};

using Sum = SumOf<true>;
using SumSlots = SumOf<false>;

// The rows that the first GEMM gives, which have gate and up unless the activation has no gate.
struct Preactivations {
  Activation activation;
  int inner;

  template <int Width>
  struct Pair {
    Elements<float, Width> gate;
    Elements<float, Width> up;
  };

  template <class Access, class T, int Width>
  [[nodiscard]] WF_HOST_DEVICE Pair<Width> load(const void* data, int row, int column) const {
    const auto one = load_floats<Access, T, Width>(data, first(row, column));
    if (!activation.is_gated()) return {one, one};
    const auto other = load_floats<Access, T, Width>(data, first(row, column) + distance(Width));
    Pair<Width> pair = {one, other};
    WF_UNROLL
    for (int i = 0; i < 2 * Width && activation.interleaved; ++i)
      (i % 2 == 0 ? pair.gate : pair.up).at[i / 2] = (i < Width ? one : other).at[i % Width];
    return pair;
  }

  template <class Access, class T, int Width>
  WF_HOST_DEVICE void store(void* data, int row, int column, const Pair<Width>& pair) const {
    Elements<float, Width> one = pair.gate;
    Elements<float, Width> other = pair.up;
    WF_UNROLL
    for (int i = 0; i < 2 * Width && activation.interleaved; ++i)
      (i < Width ? one : other).at[i % Width] = (i % 2 == 0 ? pair.gate : pair.up).at[i / 2];
    store_floats<Access, T>(data, first(row, column), one);
    if (activation.is_gated())
      store_floats<Access, T>(data, first(row, column) + distance(Width), other);
  }

 private:
  [[nodiscard]] WF_HOST_DEVICE int64_t first(int64_t row, int column) const {
    return row * inner * (activation.is_gated() ? 2 : 1) +
           (activation.interleaved ? 2 * column : column);
  }
  [[nodiscard]] WF_HOST_DEVICE int distance(int width) const {
    return activation.interleaved ? width : inner;
  }
};

struct Activate : RowTask {
  Preactivations form;
  const int32_t* used_rows;
  const void* from;
  void* out;

  template <class Access, class T, int Width>
  WF_HOST_DEVICE void run(int row, int column) const {
    if (row >= Access::template load<int32_t>(used_rows)) return;
    const auto pair = form.load<Access, T, Width>(from, row, column);
    Elements<float, Width> values;
    form.activation.specialize([&](const Activation& activation) {
      WF_UNROLL
      for (int i = 0; i < Width; ++i)
        values.at[i] = activation.of<Access>(pair.gate.at[i], pair.up.at[i]).value;
    });
    store_floats<Access, T>(out, int64_t{row} * columns + column, values);
  }
};

// For each slot. The gradient of a routing weight is that of the result times the expert's output,
// which equals `hidden` times the activations. So the outputs need not be kept.
struct ActivateBackward : RowTask {
  Preactivations form;
  Routing routing;
  const int32_t* places;
  const void* saved;
  void* hidden;  // the activations' gradient before weighting. It becomes the weighted activations
  void* grad_saved;
  float* row_weights;
  float* grad_weights;  // or null
  const void* grad_out;
  MatrixStack down_bias;  // [E, 1, H]; null data if there is none
  FloatType bias_type;
  int width;  // H

  template <class Access, class T, int Width>
  [[nodiscard]] WF_HOST_DEVICE float run(int slot, int column) const {
    const int row = Access::template load<int32_t>(places + slot);
    if (row < 0) return 0;
    const bool has_bias = down_bias.data != nullptr && column < width;
    float dot = has_bias ? bias_dot<Access, T, Width>(slot, column) : 0.0F;
    if (column >= form.inner) return dot;
    const float weight = routing.weight<Access>(slot);
    const int64_t index = int64_t{row} * form.inner + column;
    auto pair = form.load<Access, T, Width>(saved, row, column);
    auto values = load_floats<Access, T, Width>(hidden, index);
    form.activation.specialize([&](const Activation& activation) {
      WF_UNROLL
      for (int i = 0; i < Width; ++i) {
        const Activated own = activation.of<Access>(pair.gate.at[i], pair.up.at[i]);
        dot += values.at[i] * own.value;
        pair.gate.at[i] = weight * values.at[i] * own.by_gate;
        pair.up.at[i] = weight * values.at[i] * own.by_up;
        values.at[i] = weight * own.value;
      }
    });
    form.store<Access, T>(grad_saved, row, column, pair);
    store_floats<Access, T>(hidden, index, values);
    return dot;
  }

  template <class Access>
  WF_HOST_DEVICE void finish(int slot, float dot) const {
    if (grad_weights != nullptr) Access::store(grad_weights + slot, dot);
    const int row = Access::template load<int32_t>(places + slot);
    if (row >= 0) Access::store(row_weights + row, routing.weight<Access>(slot));
  }

  template <class Access, class T, int Width>
  [[nodiscard]] WF_HOST_DEVICE float bias_dot(int slot, int column) const {
    const auto grad =
        load_floats<Access, T, Width>(grad_out, int64_t{slot / routing.top} * width + column);
    const int expert = routing.expert<Access>(slot);
    float dot = 0;
    WF_UNROLL
    for (int i = 0; i < Width; ++i) {
      dot += grad.at[i] *
             load_float<Access>(down_bias.data, down_bias.index(expert, 0, column + i), bias_type);
    }
    return dot;
  }
};

// Adds each expert's rows, which gives the gradient of a bias.
struct SumExperts : RowTask {
  static constexpr int kVector =
      1;  // there are few experts, so threads are better spent on columns

  const int32_t* ends;
  const float* row_weights;  // or null, for ones
  const void* from;
  float* out;

  template <class Access, class T, int Width>
  WF_HOST_DEVICE void run(int expert, int column) const {
    const int end = Access::template load<int32_t>(ends + expert);
    float sum = 0;
    WF_UNROLL_BY(8)
    for (int64_t row = expert == 0 ? 0 : Access::template load<int32_t>(ends + expert - 1);
         row < end; ++row) {
      const float weight =
          row_weights == nullptr ? 1.0F : Access::template load<float>(row_weights + row);
      sum += weight * load_floats<Access, T, 1>(from, row * columns + column).at[0];
    }
    Access::store(out + int64_t{expert} * columns + column, sum);
  }
};

template <class Task>
concept SumsRows = std::is_same_v<Task, ActivateBackward>;

}  // namespace wavefit::moe
