// Each task decodes a few short runs of the weight onto its stack, and uses them for all its
// tokens.
#include "backends/cpu/convert.h"
#include "backends/cpu/cpu.h"
#include "backends/cpu/run_decoder.h"
#include "backends/cpu/threads.h"

namespace wavefit::cpu {
namespace {

constexpr int kTaskTokens = 24;
constexpr int kMostTaskColumns = 128;
constexpr int kPanel = RunDecoder::kMaxRun;

struct Task {
  int64_t first_token;
  int tokens;
  int first_column;
  int columns;
};

using Sums = float[kTaskTokens][kMostTaskColumns];

template <class T>
void widen(const Matrix& a, int64_t token, int first, int length, float* out) {
  const T* source = a.at<T>(token, first);
  if (a.column_stride == 1) {
    for (int i = 0; i < length; ++i) out[i] = to_float(source[i]);
  } else {
    for (int i = 0; i < length; ++i) out[i] = to_float(source[i * a.column_stride]);
  }
  std::fill(out + length, out + round_up(length, kDotMultiple), 0.0F);
}

template <class T>
void multiply_transposed(const Gemm4Operands& operands, const RunDecoder& decoder, const Task& task,
                         Sums& sums) {
  // The padding keeps the tokens' rows out of each other's cache sets.
  constexpr int kPitch = kPanel + kDotMultiple;
  alignas(64) float activations[kTaskTokens][kPitch];
  RunDecoder::Buffer buffers[kDotRows];
  for (int k = 0; k < operands.k; k += kPanel) {
    const int length = lesser(operands.k - k, kPanel);
    for (int t = 0; t < task.tokens; ++t)
      widen<T>(operands.a, task.first_token + t, k, length, activations[t]);
    for (int first = 0; first < task.columns; first += kDotRows) {
      DotOperands dot = {.weights = {},
                         .activations = activations[0],
                         .activation_pitch = kPitch,
                         .tokens = task.tokens,
                         .depth = round_up(length, kDotMultiple),
                         .sums = &sums[0][first],
                         .sum_pitch = kMostTaskColumns};
      for (int r = 0; r < kDotRows; ++r) {
        const int64_t row = task.first_column + lesser(first + r, task.columns - 1);
        dot.weights[r] = decoder.decode(row * operands.k + k, length, buffers[r]);
      }
      inner_loops().dot(dot);
    }
  }
}

template <class T>
void multiply_untransposed(const Gemm4Operands& operands, const RunDecoder& decoder,
                           const Task& task, Sums& sums) {
  RunDecoder::Buffer buffer;
  for (int first = 0; first < operands.k; first += kPanel) {
    Sums panel = {};  // adding by panels keeps the error of a long K small
    for (int64_t k = first; k < lesser(first + kPanel, operands.k); ++k) {
      const float* weights =
          decoder.decode(k * operands.n + task.first_column, task.columns, buffer);
      for (int t = 0; t < task.tokens; ++t) {
        const float activation = to_float(*operands.a.at<T>(task.first_token + t, k));
        for (int c = 0; c < task.columns; ++c) panel[t][c] += activation * weights[c];
      }
    }
    for (int t = 0; t < task.tokens; ++t) {
      for (int c = 0; c < task.columns; ++c) sums[t][c] += panel[t][c];
    }
  }
}

float bias_at(const Bias& bias, int column) {
  if (bias.data == nullptr) return 0.0F;
  return with_type(bias.type, [&]<class T>(T) {
    return to_float(static_cast<const T*>(bias.data)[column * bias.stride]);
  });
}

template <class T>
void run(const Gemm4Operands& operands, const RunDecoder& decoder, const Task& task) {
  Sums sums;
  for (int t = 0; t < task.tokens; ++t) std::ranges::fill(sums[t], 0.0F);
  if (operands.transpose) {
    multiply_transposed<T>(operands, decoder, task, sums);
  } else {
    multiply_untransposed<T>(operands, decoder, task, sums);
  }
  for (int c = 0; c < task.columns; ++c) {
    const int column = task.first_column + c;
    const float bias = bias_at(operands.bias, column);
    for (int t = 0; t < task.tokens; ++t) {
      *operands.out.at<T>(task.first_token + t, column) = round_to<T>(sums[t][c] + bias);
    }
  }
}

}  // namespace

void gemm4(const Gemm4Operands& operands) {
  if (operands.m == 0 || operands.n == 0) return;
  // Every thread gets the same number of tasks.
  const int even_tasks = round_up(ceil_div(operands.n, kMostTaskColumns), thread_count());
  const int task_columns = round_up(ceil_div(operands.n, even_tasks), kDotRows);
  const int column_tasks = ceil_div(operands.n, task_columns);
  const RunDecoder decoder(operands.weight);
  with_type(operands.type, [&]<class T>(T) {
    run_tasks(ceil_div(operands.m, kTaskTokens) * column_tasks, [&](int64_t index) {
      const int64_t first_token = index / column_tasks * kTaskTokens;
      const int first_column = static_cast<int>(index % column_tasks) * task_columns;
      run<T>(operands, decoder,
             {first_token, static_cast<int>(lesser(operands.m - first_token, kTaskTokens)),
              first_column, lesser(operands.n - first_column, task_columns)});
    });
  });
}

}  // namespace wavefit::cpu
