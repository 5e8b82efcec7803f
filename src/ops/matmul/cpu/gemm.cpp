// Each task widens a few of the right operand's lines, and streams the left
// operand's past them. Every sum is made in the same order, whatever the task's place or size.
#include <memory>
#include <optional>
#include <span>

#include "backends/cpu/threads.h"
#include "ops/matmul/cpu/gemm.h"
#include "ops/matmul/cpu/line_reader.h"

namespace wavefit::cpu {
namespace {

constexpr int kTaskColumns = 48;
constexpr int kMostTaskRows = 2 * LineReader::kMostLines;

struct Span {
  int64_t begin;
  int64_t end;

  [[nodiscard]] int length() const { return static_cast<int>(end - begin); }

  // Part `index`, of parts that are `size` long.
  [[nodiscard]] Span part(int64_t index, int size) const {
    return {begin + index * size, min(begin + (index + 1) * size, end)};
  }
};

struct Block {
  int batch;
  Span rows;
  Span columns;
};

using Sums = float[kTaskColumns][kMostTaskRows];

// One thread's working memory, which is far too much for a stack.
struct Scratch {
  Dequant::Buffer held[kTaskColumns];
  Dequant::Buffer streamed[LineReader::kMostLines];
  Sums sums;  // of one step along the depth
  double totals[kTaskColumns][kMostTaskRows];
  double row_factors[kMostTaskRows];  // what that step's sums are multiplied by
  double column_factors[kTaskColumns];
};

// The calling thread keeps it, since new pages would cost a small product more than its work.
Scratch* scratch_for_threads() {
  thread_local std::unique_ptr<Scratch[]> memory;
  thread_local int count = 0;
  if (count < thread_count()) {
    memory = std::make_unique_for_overwrite<Scratch[]>(thread_count());
    count = thread_count();
  }
  return memory.get();
}

class Multiplier {
 public:
  Multiplier(const ScaledMatmul& matmul, const Dequant* decoder)
      : matmul_(matmul),
        mma_a_(matmul.mma_a, matmul.type, matmul.a_encoding, decoder),
        mma_b_(matmul.mma_b, matmul.type, matmul.b_encoding, nullptr) {}

  // Covers `batches` blocks like `first`.
  void run(const Block& first, int batches) const {
    const int64_t rows = first.rows.length();
    const auto across = ceil_div<int64_t>(first.columns.length(), kTaskColumns);
    if (rows == 0) return;
    // Every thread gets the same number of tasks.
    int64_t down = ceil_div(rows, kMostTaskRows);
    if (batches == 1) down = round_up(down, thread_count());
    const auto task_rows = static_cast<int>(round_up(ceil_div(rows, down), kDotRows));
    down = ceil_div(rows, task_rows);
    Scratch* const scratch = scratch_for_threads();
    run_tasks_by_thread(batches * across * down, [&](int64_t index, int thread) {
      run_task({first.batch + static_cast<int>(index / (across * down)),
                first.rows.part(index % down, task_rows),
                first.columns.part(index / down % across, kTaskColumns)},
               scratch[thread]);
    });
  }

 private:
  [[nodiscard]] Span depth_of(int batch) const {
    if (matmul_.ragged != Ragged::kK) return {0, matmul_.k};
    return {batch == 0 ? 0 : matmul_.ends[batch - 1], matmul_.ends[batch]};
  }

  // A float holds one step's sum of int8 products exactly, and a double holds the total.
  void run_task(const Block& task, Scratch& scratch) const {
    static_assert(LineReader::kMostDepth * 128 * 128 <= 1 << 24);
    const Span depth = depth_of(task.batch);
    if (depth.length() == 0 && matmul_.epilogue.accumulate && matmul_.bias.data == nullptr) return;
    const bool by_blocks = matmul_.scale_kind == ScaleKind::kBlocks;
    const int step = by_blocks ? kScaleBlock : LineReader::kMostDepth;
    Sums& sums = scratch.sums;
    clear(task, scratch.totals);
    std::ranges::fill(scratch.row_factors, 1.0);
    std::ranges::fill(scratch.column_factors, 1.0);
    for (int64_t k = depth.begin; k < depth.end; k += step) {
      const auto length = static_cast<int>(min(depth.end - k, step));
      if (make_sums(task, k, length, true, scratch) && !are_finite(task, sums))
        make_sums(task, k, length, false, scratch);  // in case it was the gain that overflowed
      if (by_blocks) take_scales(task, static_cast<int>(k / kScaleBlock), scratch);
      visit_factors(task, scratch, [&](int r, int c, double factor) {
        scratch.totals[c][r] += sums[c][r] * factor;
      });
    }
    const bool mn_major = matmul_.scale_kind == ScaleKind::kPerRow;
    if (mn_major) take_scales(task, 0, scratch);
    visit_factors(task, scratch, [&](int r, int c, double factor) {
      sums[c][r] =
          static_cast<float>(mn_major ? scratch.totals[c][r] * factor : scratch.totals[c][r]);
    });
    const auto add = [](float& sum, auto value) { sum += to_float(value); };
    matmul_.epilogue.apply(
        sums,
        [&](Sums& values) {
          if (matmul_.bias.data != nullptr)
            visit(task, matmul_.bias, matmul_.bias_type, values, add);
        },
        [&](Sums& values) { visit(task, matmul_.out, matmul_.out_type, values, add); });
    visit(task, matmul_.out, matmul_.out_type, sums,
          []<class T>(float sum, T& out) { out = round_to<T>(sum); });
  }

  template <class T>
  static void clear(const Block& task, T (&sums)[kTaskColumns][kMostTaskRows]) {
    for (int c = 0; c < task.columns.length(); ++c)
      std::fill_n(sums[c], round_up(task.rows.length(), kDotRows), T{0});
  }

  static bool are_finite(const Block& task, const Sums& sums) {
    return std::ranges::all_of(std::span(sums, task.columns.length()), [&](const auto& column) {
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

  // Gives each of a task's places the exact product of its two factors.
  template <class Visitor>
  static void visit_factors(const Block& task, const Scratch& scratch, const Visitor& visitor) {
    const int rows = task.rows.length();
    for (int c = 0; c < task.columns.length(); ++c) {
      const double own = scratch.column_factors[c];
      for (int r = 0; r < rows; ++r) visitor(r, c, scratch.row_factors[r] * own);
    }
  }

  // One step's sums and their factors. Gives whether any line was amplified.
  bool make_sums(const Block& task, int64_t k, int depth, bool amplifies, Scratch& scratch) const {
    auto& [held, streamed, sums, totals, row_factors, column_factors] = scratch;
    bool amplified = false;
    const float* starts[LineReader::kMostLines];
    const auto read = [&](const LineReader& reader, const LineReader::Window& window,
                          Dequant::Buffer* buffers, double* factors) {
      reader.read(window, buffers, starts);
      for (int i = 0; i < window.lines; ++i) {
        factors[i] = amplifies ? reader.amplify(buffers[i], depth) : 1.0;
        amplified |= factors[i] != 1.0;
      }
    };
    clear(task, sums);
    read(mma_b_, {task.batch, task.columns.begin, task.columns.length(), k, depth}, held,
         column_factors);
    const int strip = mma_a_.runs_across() ? LineReader::kMostLines : kDotRows;
    for (int first = 0; first < task.rows.length(); first += strip) {
      const int lines = min(task.rows.length() - first, strip);
      read(mma_a_, {task.batch, task.rows.begin + first, lines, k, depth}, streamed,
           row_factors + first);
      for (int line = 0; line < lines; line += kDotRows) {
        DotOperands dot = {.weights = {},
                           .activations = held[0].values,
                           .activation_pitch = LineReader::kPitch,
                           .tokens = task.columns.length(),
                           .depth = round_up(depth, kDotMultiple),
                           .sums = &sums[0][first + line],
                           .sum_pitch = kMostTaskRows};
        for (int r = 0; r < kDotRows; ++r) dot.weights[r] = starts[min(line + r, lines - 1)];
        inner_loops().dot(dot);
      }
    }
    return amplified;
  }

  // Pairs each sum with its element of `stack`, in the order of the output's memory.
  template <class Visitor>
  void visit(const Block& task, const MatrixStack& stack, FloatType type, Sums& sums,
             const Visitor& visitor) const {
    const int rows = task.rows.length();
    const int columns = task.columns.length();
    with_type(type, [&]<class T>(T) {
      const auto pair = [&](int r, int c) {
        visitor(sums[c][r], *stack.at<T>(task.batch, task.rows.begin + r, task.columns.begin + c));
      };
      if (matmul_.out_is_row_major()) {
        for (int r = 0; r < rows; ++r) {
          for (int c = 0; c < columns; ++c) pair(r, c);
        }
      } else {
        for (int c = 0; c < columns; ++c) {
          for (int r = 0; r < rows; ++r) pair(r, c);
        }
      }
    });
  }

  const ScaledMatmul& matmul_;
  LineReader mma_a_;
  LineReader mma_b_;
};

// Groups along the columns, and then zeros for what lies past the last.
void multiply_groups(const ScaledMatmul& matmul, const Dequant* decoder) {
  const Span rows = {0, matmul.m};
  int begin = 0;
  for (int group = 0; group < matmul.batches; begin = matmul.ends[group++])
    Multiplier(matmul, decoder).run({group, rows, {begin, matmul.ends[group]}}, 1);
  ScaledMatmul tail = matmul;
  tail.scale_kind = ScaleKind::kNone;
  tail.k = 0;
  tail.bias = {};
  Multiplier(tail, decoder).run({0, rows, {begin, matmul.n}}, 1);
}

}  // namespace

void gemm(const ScaledMatmul& matmul, const Weight4bit* weight) {
  std::optional<Dequant> decoder;
  if (weight != nullptr) decoder.emplace(*weight);
  // The left operand should be the one with more lines.
  const bool has_groups = matmul.ragged == Ragged::kM || matmul.ragged == Ragged::kN;
  const bool swap =
      weight == nullptr && (has_groups ? matmul.ragged == Ragged::kM : matmul.n > matmul.m);
  const ScaledMatmul seen = swap ? matmul.transposed() : matmul;
  if (has_groups) {
    multiply_groups(seen, decoder ? &*decoder : nullptr);
  } else {
    Multiplier(seen, decoder ? &*decoder : nullptr)
        .run({0, {0, seen.m}, {0, seen.n}}, seen.batches);
  }
}

}  // namespace wavefit::cpu
