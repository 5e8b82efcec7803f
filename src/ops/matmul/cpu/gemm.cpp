// Each task converts a few rows of mma_b to fp32, and passes the rows of mma_a over them. The
// accumulation order is the same whatever the task's position or size.
#include <span>

#include "backends/cpu/threads.h"
#include "ops/matmul/cpu/gemm.h"
#include "ops/matmul/cpu/operand_loader.h"
#include "ops/matmul/cpu/output.h"
#include "ops/matmul/cpu/quantized_gemm.h"

namespace wavefit::cpu {
namespace {

constexpr int kTaskColumns = 48;
constexpr int kMaxTaskRows = 2 * OperandLoader::kMaxRows;

using Accumulators = float[kTaskColumns][kMaxTaskRows];

// One thread's working memory, which is far too much for a stack.
struct Scratch {
  OperandLoader::Buffer b_rows[kTaskColumns];
  OperandLoader::Buffer a_rows[OperandLoader::kMaxRows];
  Accumulators acc;  // of one K block
  double wide_acc[kTaskColumns][kMaxTaskRows];
  double row_factors[kMaxTaskRows];  // what acc is multiplied by
  double column_factors[kTaskColumns];
};

class Gemm {
 public:
  Gemm(const ScaledMatmul& matmul, FloatType type_of_a)
      : matmul_(matmul),
        mma_a_(matmul.mma_a, type_of_a, matmul.a_encoding),
        mma_b_(matmul.mma_b, matmul.type, matmul.b_encoding) {}

  // Covers `batches` blocks like `first`.
  void run(const Block& first, int batches) const {
    const int64_t rows = first.rows.length();
    const auto tiles_n = ceil_div<int64_t>(first.columns.length(), kTaskColumns);
    if (rows == 0) return;
    // Every thread gets the same number of tasks.
    int64_t tiles_m = ceil_div(rows, kMaxTaskRows);
    if (batches == 1) tiles_m = round_up(tiles_m, thread_count());
    const auto task_rows = static_cast<int>(round_up(ceil_div(rows, tiles_m), kDotRows));
    tiles_m = ceil_div(rows, task_rows);
    auto* const scratch = scratch_for_threads<Scratch>();
    run_tasks_by_thread(batches * tiles_n * tiles_m, [&](int64_t index, int thread) {
      run_task({first.batch + static_cast<int>(index / (tiles_n * tiles_m)),
                first.rows.tile(index % tiles_m, task_rows),
                first.columns.tile(index / tiles_m % tiles_n, kTaskColumns)},
               scratch[thread]);
    });
  }

 private:
  [[nodiscard]] Span k_range_of(int batch) const {
    if (matmul_.ragged != Ragged::kK) return {0, matmul_.k};
    return {batch == 0 ? 0 : matmul_.ends[batch - 1], matmul_.ends[batch]};
  }

  // A float holds one K block's sum of int8 products exactly, and a double holds that of all K.
  void run_task(const Block& task, Scratch& scratch) const {
    static_assert(OperandLoader::kMaxK * 128 * 128 <= 1 << 24);
    const Span k_range = k_range_of(task.batch);
    if (k_range.length() == 0 && matmul_.epilogue.accumulate && matmul_.bias.data == nullptr)
      return;
    const bool by_blocks = matmul_.scale_kind == ScaleKind::kBlocks;
    const int block_k = by_blocks ? kScaleBlock : OperandLoader::kMaxK;
    Accumulators& acc = scratch.acc;
    clear(task, scratch.wide_acc);
    std::ranges::fill(scratch.row_factors, 1.0);
    std::ranges::fill(scratch.column_factors, 1.0);
    for (int64_t k = k_range.begin; k < k_range.end; k += block_k) {
      const auto length = static_cast<int>(min(k_range.end - k, block_k));
      if (multiply_block(task, k, length, true, scratch) && !are_finite(task, acc))
        multiply_block(task, k, length, false, scratch);  // in case it was the gain that overflowed
      if (by_blocks) take_scales(task, static_cast<int>(k / kScaleBlock), scratch);
      visit_factors(task, scratch, [&](int r, int c, double factor) {
        scratch.wide_acc[c][r] += acc[c][r] * factor;
      });
    }
    const bool per_row = matmul_.scale_kind == ScaleKind::kPerRow;
    if (per_row) take_scales(task, 0, scratch);
    visit_factors(task, scratch, [&](int r, int c, double factor) {
      acc[c][r] =
          static_cast<float>(per_row ? scratch.wide_acc[c][r] * factor : scratch.wide_acc[c][r]);
    });
    Output(matmul_, task).store(acc);
  }

  template <class T>
  static void clear(const Block& task, T (&acc)[kTaskColumns][kMaxTaskRows]) {
    for (int c = 0; c < task.columns.length(); ++c)
      std::fill_n(acc[c], round_up(task.rows.length(), kDotRows), T{0});
  }

  static bool are_finite(const Block& task, const Accumulators& acc) {
    return std::ranges::all_of(std::span(acc, task.columns.length()), [&](const auto& column) {
      return std::all_of(column, column + task.rows.length(), is_finite);
    });
  }

  void take_scales(const Block& task, int block, Scratch& scratch) const {
    for (int r = 0; r < task.rows.length(); ++r)
      scratch.row_factors[r] = *matmul_.a_encoding.scale(task.batch, task.rows.begin + r, block);
    for (int c = 0; c < task.columns.length(); ++c) {
      scratch.column_factors[c] =
          *matmul_.b_encoding.scale(task.batch, task.columns.begin + c, block);
    }
  }

  // Gives each of a task's outputs the exact product of its two factors.
  template <class Visitor>
  static void visit_factors(const Block& task, const Scratch& scratch, const Visitor& visitor) {
    const int rows = task.rows.length();
    for (int c = 0; c < task.columns.length(); ++c) {
      const double own = scratch.column_factors[c];
      for (int r = 0; r < rows; ++r) visitor(r, c, scratch.row_factors[r] * own);
    }
  }

  // Fills acc and the factors for one K block. Gives whether any row was amplified.
  bool multiply_block(const Block& task, int64_t k, int length, bool amplifies,
                      Scratch& scratch) const {
    auto& [b_rows, a_rows, acc, wide_acc, row_factors, column_factors] = scratch;
    bool amplified = false;
    const auto read = [&](const OperandLoader& loader, const OperandLoader::Window& window,
                          OperandLoader::Buffer* buffers, double* factors) {
      loader.read(window, buffers);
      for (int i = 0; i < window.rows; ++i) {
        factors[i] = amplifies ? loader.amplify(buffers[i].values, length) : 1.0;
        amplified |= factors[i] != 1.0;
      }
    };
    clear(task, acc);
    read(mma_b_, {task.batch, task.columns.begin, task.columns.length(), k, length}, b_rows,
         column_factors);
    const int strip = mma_a_.is_mn_major() ? OperandLoader::kMaxRows : kDotRows;
    for (int first = 0; first < task.rows.length(); first += strip) {
      const int rows = min(task.rows.length() - first, strip);
      read(mma_a_, {task.batch, task.rows.begin + first, rows, k, length}, a_rows,
           row_factors + first);
      for (int row = 0; row < rows; row += kDotRows) {
        DotOperands dot = {.weights = {},
                           .activations = b_rows[0].values,
                           .activation_pitch = OperandLoader::kPitch,
                           .tokens = task.columns.length(),
                           .length = round_up(length, kDotMultiple),
                           .acc = &acc[0][first + row],
                           .acc_pitch = kMaxTaskRows};
        for (int r = 0; r < kDotRows; ++r) dot.weights[r] = a_rows[min(row + r, rows - 1)].values;
        inner_loops().dot(dot);
      }
    }
    return amplified;
  }

  const ScaledMatmul& matmul_;
  OperandLoader mma_a_;
  OperandLoader mma_b_;
};

// Covers `batches` blocks like `first`.
void multiply(const ScaledMatmul& matmul, const QuantizedWeight* weight, FloatType type_of_a,
              Block first, int batches) {
  if (weight == nullptr || matmul.k == 0) return Gemm(matmul, type_of_a).run(first, batches);
  for (int i = 0; i < batches; ++i, ++first.batch) quantized_gemm(matmul, *weight, first);
}

// Groups along the columns, and then zeros for what lies past the last.
void multiply_groups(const ScaledMatmul& matmul, const QuantizedWeight* weight,
                     FloatType type_of_a) {
  const Span rows = {0, matmul.m};
  int begin = 0;
  for (int group = 0; group < matmul.batches; begin = matmul.ends[group++])
    multiply(matmul, weight, type_of_a, {group, rows, {begin, matmul.ends[group]}}, 1);
  ScaledMatmul tail = matmul;
  tail.scale_kind = ScaleKind::kNone;
  tail.k = 0;
  tail.bias = {};
  Gemm(tail, type_of_a).run({0, rows, {begin, matmul.n}}, 1);
}

}  // namespace

void gemm(const ScaledMatmul& matmul, const QuantizedWeight* weight) {
  // mma_a should be the one with more rows.
  const bool has_groups = matmul.ragged == Ragged::kM || matmul.ragged == Ragged::kN;
  const bool swap =
      weight == nullptr && (has_groups ? matmul.ragged == Ragged::kM : matmul.n > matmul.m);
  const ScaledMatmul seen = swap ? matmul.transposed() : matmul;
  if (has_groups) {
    multiply_groups(seen, weight, seen.type);
  } else {
    multiply(seen, weight, seen.type, {0, {0, seen.m}, {0, seen.n}}, seen.batches);
  }
}

void mixed_gemm(const ScaledMatmul& matmul, FloatType type_of_a) {
  multiply_groups(matmul, nullptr, type_of_a);
}

}  // namespace wavefit::cpu
