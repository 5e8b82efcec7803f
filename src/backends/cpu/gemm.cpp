// Each task widens a few of the right operand's lines onto its stack, and streams the left
// operand's past them. Every sum is made in the same order, whatever the task's place or size.
#include <optional>

#include "backends/cpu/cpu.h"
#include "backends/cpu/line_reader.h"
#include "backends/cpu/threads.h"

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
    return {begin + index * size, lesser(begin + (index + 1) * size, end)};
  }
};

struct Block {
  int batch;
  Span rows;
  Span columns;
};

using Sums = float[kTaskColumns][kMostTaskRows];

class Multiplier {
 public:
  Multiplier(const ScaledProduct& product, const RunDecoder* decoder)
      : product_(product),
        left_(product.left, product.type, product.left_encoding, decoder),
        right_(product.right, product.type, product.right_encoding, nullptr) {}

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
    run_tasks(batches * across * down, [&](int64_t index) {
      run_task({first.batch + static_cast<int>(index / (across * down)),
                first.rows.part(index % down, task_rows),
                first.columns.part(index / down % across, kTaskColumns)});
    });
  }

 private:
  [[nodiscard]] Span depth_of(int batch) const {
    if (product_.ragged != Ragged::kDepth) return {0, product_.depth};
    return {batch == 0 ? 0 : product_.ends[batch - 1], product_.ends[batch]};
  }

  void run_task(const Block& task) const {
    const Span depth = depth_of(task.batch);
    if (depth.length() == 0 && product_.accumulate && product_.bias.data == nullptr) return;
    Sums sums;
    if (product_.scale_kind == ScaleKind::kNone) {
      clear(task, sums);
      for (int64_t k = depth.begin; k < depth.end; k += LineReader::kMostDepth)
        add_products(task, k, static_cast<int>(lesser(depth.end - k, LineReader::kMostDepth)),
                     sums);
    } else {
      make_scaled_sums(task, sums);
    }
    const auto add = [](float& sum, auto value) { sum += to_float(value); };
    if (product_.bias.data != nullptr) visit(task, product_.bias, product_.bias_type, sums, add);
    if (product_.accumulate) visit(task, product_.out, product_.out_type, sums, add);
    visit(task, product_.out, product_.out_type, sums,
          []<class T>(float sum, T& out) { out = round_to<T>(sum); });
  }

  template <class T>
  static void clear(const Block& task, T (&sums)[kTaskColumns][kMostTaskRows]) {
    for (int c = 0; c < task.columns.length(); ++c)
      std::fill_n(sums[c], round_up(task.rows.length(), kDotRows), T{0});
  }

  // A float holds one step's sum of int8 products exactly, and a double holds the total.
  void make_scaled_sums(const Block& task, Sums& sums) const {
    static_assert(LineReader::kMostDepth * 128 * 128 <= 1 << 24);
    const bool by_blocks = product_.scale_kind == ScaleKind::kBlocks;
    const int step = by_blocks ? kScaleBlock : LineReader::kMostDepth;
    double totals[kTaskColumns][kMostTaskRows];
    clear(task, totals);
    for (int k = 0; k < product_.depth; k += step) {
      clear(task, sums);
      add_products(task, k, lesser(product_.depth - k, step), sums);
      visit_scales(task, by_blocks ? k / kScaleBlock : 0, [&](int r, int c, double scale) {
        totals[c][r] += by_blocks ? sums[c][r] * scale : sums[c][r];
      });
    }
    visit_scales(task, 0, [&](int r, int c, double scale) {
      sums[c][r] = static_cast<float>(by_blocks ? totals[c][r] : totals[c][r] * scale);
    });
  }

  // Gives each of a task's places the exact product of its two scales.
  template <class Visitor>
  void visit_scales(const Block& task, int block, const Visitor& visitor) const {
    const int rows = task.rows.length();
    double of_rows[kMostTaskRows];
    for (int r = 0; r < rows; ++r)
      of_rows[r] = *product_.left_encoding.scale(task.batch, task.rows.begin + r, block);
    for (int c = 0; c < task.columns.length(); ++c) {
      const double own = *product_.right_encoding.scale(task.batch, task.columns.begin + c, block);
      for (int r = 0; r < rows; ++r) visitor(r, c, of_rows[r] * own);
    }
  }

  void add_products(const Block& task, int64_t k, int depth, Sums& sums) const {
    RunDecoder::Buffer held[kTaskColumns];
    RunDecoder::Buffer streamed[LineReader::kMostLines];
    const float* starts[LineReader::kMostLines];
    right_.read({task.batch, task.columns.begin, task.columns.length(), k, depth}, held, starts);
    const int strip = left_.runs_across() ? LineReader::kMostLines : kDotRows;
    for (int first = 0; first < task.rows.length(); first += strip) {
      const int lines = lesser(task.rows.length() - first, strip);
      left_.read({task.batch, task.rows.begin + first, lines, k, depth}, streamed, starts);
      for (int line = 0; line < lines; line += kDotRows) {
        DotOperands dot = {.weights = {},
                           .activations = held[0].values,
                           .activation_pitch = LineReader::kPitch,
                           .tokens = task.columns.length(),
                           .depth = round_up(depth, kDotMultiple),
                           .sums = &sums[0][first + line],
                           .sum_pitch = kMostTaskRows};
        for (int r = 0; r < kDotRows; ++r) dot.weights[r] = starts[lesser(line + r, lines - 1)];
        inner_loops().dot(dot);
      }
    }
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
      if (product_.out_is_row_major()) {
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

  const ScaledProduct& product_;
  LineReader left_;
  LineReader right_;
};

// Groups along the columns, and then zeros for what lies past the last.
void multiply_groups(const ScaledProduct& product, const RunDecoder* decoder) {
  const Span rows = {0, product.rows};
  int begin = 0;
  for (int group = 0; group < product.batches; begin = product.ends[group++])
    Multiplier(product, decoder).run({group, rows, {begin, product.ends[group]}}, 1);
  ScaledProduct tail = product;
  tail.scale_kind = ScaleKind::kNone;
  tail.depth = 0;
  tail.bias = {};
  Multiplier(tail, decoder).run({0, rows, {begin, product.columns}}, 1);
}

}  // namespace

void gemm(const ScaledProduct& product, const Weight4bit* weight) {
  std::optional<RunDecoder> decoder;
  if (weight != nullptr) decoder.emplace(*weight);
  // The left operand should be the one with more lines.
  const bool has_groups = product.ragged == Ragged::kRows || product.ragged == Ragged::kColumns;
  const bool swap = weight == nullptr &&
                    (has_groups ? product.ragged == Ragged::kRows : product.columns > product.rows);
  const ScaledProduct seen = swap ? product.transposed() : product;
  if (has_groups) {
    multiply_groups(seen, decoder ? &*decoder : nullptr);
  } else {
    Multiplier(seen, decoder ? &*decoder : nullptr)
        .run({0, {0, seen.rows}, {0, seen.columns}}, seen.batches);
  }
}

}  // namespace wavefit::cpu
