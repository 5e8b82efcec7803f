// The activations are converted to fp32 once, in the order in which the weight decodes. Each task
// then passes tiles of the weight over some of them. Tiles cut K at fixed places, so a sum's order
// is the same whatever the tasks are.
//
// A block's rows are the layer's outputs, and its columns are the tokens.
#include "ops/matmul/cpu/quantized_gemm.h"

#include <memory>

#include "backends/cpu/threads.h"
#include "ops/matmul/cpu/operand_loader.h"

namespace wavefit::cpu {
namespace {

// A tile's columns of this many tokens stay in L2.
constexpr int kTaskTokens = 96;
constexpr int kTaskOutputs = 512;

// More tokens than fill this are converted in turns.
constexpr int64_t kBatchFloats = int64_t{1} << 21;

// Less work than this, in elements, is done before another thread would wake.
constexpr int64_t kLeastConverted = 1 << 16;
constexpr int64_t kLeastProducts = 1 << 18;

constexpr int kSumPitch = kTaskOutputs + kDotMultiple;

struct Scratch {
  TileScratch tile;
  float sums[kTaskTokens][kSumPitch];
  float plain_sums[kSumPitch];
};

// Memory on a cache line, which the calling thread keeps for its next call.
float* kept_floats(int64_t count) {
  struct alignas(64) Line {
    float values[kDotMultiple];
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local int64_t size = 0;
  // It shrinks again after a very long K.
  if (count > size || size > max(count, 4 * kBatchFloats)) {
    memory = std::make_unique_for_overwrite<Line[]>(ceil_div(count, kDotMultiple));
    size = count;
  }
  return reinterpret_cast<float*>(memory.get());
}

class QuantizedGemm {
 public:
  QuantizedGemm(const ScaledMatmul& matmul, const QuantizedWeight& weight, const Block& block)
      : matmul_(matmul),
        weight_(weight),
        loader_(matmul.mma_b, matmul.type, matmul.b_encoding),
        batch_(block.batch),
        is_transposed_(matmul.mma_a.column_stride == 1),
        padded_k_(round_up(matmul.k, packed::kBlockK)),
        pitch_(padded_k_ + kDotMultiple),
        most_tokens_(
            static_cast<int>(clamp<int64_t>(kBatchFloats / pitch_, 1, block.columns.length()))),
        activations_(kept_floats(2 * pitch_ * most_tokens_)) {
    const int64_t first = matmul.mma_a.index(batch_, 0, 0);
    origin_ = weight.packed ? (first >> kPackedRowShift) / kTileRows : first;
    if (weight.packed && weight.packed->format.has_order)
      order_ = weight.packed->order(static_cast<int>(origin_ / weight.packed->strips));
  }

  void run(const Span& tokens) const {
    const int turns = ceil_div(tokens.length(), most_tokens_);
    for (int turn = 0; turn < turns; ++turn)
      run_turn(tokens.tile(turn, ceil_div(tokens.length(), turns)));
  }

 private:
  void run_turn(const Span& tokens) const {
    const int count = tokens.length();
    const auto share = static_cast<int>(ceil_div(kLeastConverted, pitch_));
    run_tasks(ceil_div(count, share), [&](int64_t index) {
      const Span own = tokens.tile(index, share);
      for (int64_t token = own.begin; token < own.end; ++token)
        convert(token, token - tokens.begin);
    });

    // Threads get equal numbers of tasks, where there are enough outputs for that.
    const int task_tokens =
        min(round_up(ceil_div(count, ceil_div(count, kTaskTokens)), 6), kTaskTokens);
    const int token_tiles = ceil_div(count, task_tokens);
    const auto threads = static_cast<int>(
        clamp<int64_t>(int64_t{matmul_.m} * matmul_.k / kLeastProducts * count, 1, thread_count()));
    const int task_outputs =
        round_up(ceil_div(matmul_.m, round_up(ceil_div(matmul_.m, kTaskOutputs), threads)),
                 is_transposed_ ? kTileRows : packed::kBlockK);
    auto* const scratch = scratch_for_threads<Scratch>();
    run_tasks_by_thread(
        int64_t{ceil_div(matmul_.m, task_outputs)} * token_tiles, [&](int64_t index, int thread) {
          const Block task = {batch_, Span{0, matmul_.m}.tile(index / token_tiles, task_outputs),
                              tokens.tile(index % token_tiles, task_tokens)};
          run_task(task, task.columns.begin - tokens.begin, scratch[thread]);
        });
  }

  // A token's row of activations is followed by the factor that undoes its gain.
  [[nodiscard]] float* amplified(int64_t slot) const { return activations_ + slot * pitch_; }
  [[nodiscard]] float& factor(int64_t slot) const { return amplified(slot)[padded_k_]; }

  // The same without the gain, if there is one.
  [[nodiscard]] float* plain(int64_t slot) const { return amplified(most_tokens_ + slot); }

  void convert(int64_t token, int64_t slot) const {
    widen(token, amplified(slot), plain(slot));
    factor(slot) = static_cast<float>(loader_.amplify(amplified(slot), padded_k_));
    if (factor(slot) == 1.0F) return;
    widen(token, plain(slot), amplified(slot));
    std::copy_n(plain(slot), padded_k_, amplified(slot));
    loader_.amplify(amplified(slot), padded_k_);
  }

  // Act-order overwrites `spare`.
  void widen(int64_t token, float* values, float* spare) const {
    const int k = matmul_.k;
    const bool gathers = is_transposed_ && order_ != nullptr;
    loader_.read_run(matmul_.mma_b.index(batch_, token, 0), matmul_.mma_b.column_stride, k,
                     gathers ? spare : values);
    for (int i = 0; gathers && i < k; ++i) values[i] = spare[column_at<Access>(order_, i, k)];
    std::fill(values + k, values + padded_k_, 0.0F);
    if (is_transposed_) return loops_.split(values, padded_k_);
    apply_global_scales({0, k}, values);
  }

  // To a value for each of some stored rows: their sums, or for a @ w their activations.
  void apply_global_scales(const Span& rows, float* values) const {
    if (!weight_.packed || !weight_.packed->format.has_global_scales()) return;
    for (int64_t row = rows.begin; row < rows.end; ++row)
      *values++ *= PackedRow<Access>(*weight_.packed, origin_ * kTileRows + row).global_scale();
  }

  void run_task(const Block& task, int64_t first_slot, Scratch& scratch) const {
    multiply(task.rows,
             {amplified(first_slot), pitch_, task.columns.length(), scratch.sums[0], kSumPitch},
             scratch.tile);
    for (int t = 0; t < task.columns.length(); ++t) {
      if (factor(first_slot + t) != 1.0F)
        undo_gain(task.rows, first_slot + t, scratch.sums[t], scratch);
    }
    Output(matmul_, task, is_transposed_ ? nullptr : order_).store(scratch.sums);
  }

  // Where the gain may have overflowed, takes the sum without it.
  void undo_gain(const Span& outputs, int64_t slot, float* sums, Scratch& scratch) const {
    if (!std::all_of(sums, sums + outputs.length(), is_finite))
      multiply(outputs, {plain(slot), pitch_, 1, scratch.plain_sums, kSumPitch}, scratch.tile);
    for (int i = 0; i < outputs.length(); ++i)
      sums[i] = is_finite(sums[i]) ? sums[i] * factor(slot) : scratch.plain_sums[i];
  }

  // Fills the product's sums, for all of K.
  void multiply(const Span& outputs, const TileProduct& product, TileScratch& scratch) const {
    const int padded = round_up(outputs.length(), is_transposed_ ? kTileRows : packed::kBlockK);
    for (int t = 0; t < product.tokens; ++t)
      std::fill_n(product.sums + t * kSumPitch, padded, 0.0F);
    if (is_transposed_) return multiply_rows(outputs, product, scratch);
    const Span all_k = {0, matmul_.k};
    TileProduct part = product;
    for (int i = 0; i < ceil_div(matmul_.k, kTileRows); ++i, part.activations += kTileRows)
      loops_.multiply_columns(tile_of(all_k.tile(i, kTileRows), outputs), part, scratch);
    for (int t = 0; t < product.tokens; ++t) loops_.join(product.sums + t * kSumPitch, padded);
  }

  void multiply_rows(const Span& outputs, const TileProduct& product, TileScratch& scratch) const {
    const int strips = ceil_div(outputs.length(), kTileRows);
    const int steps = ceil_div(matmul_.k, kTileColumns);
    const auto multiply_tile = [&](int strip, int step) {
      TileProduct part = product;
      part.activations += int64_t{step} * kTileColumns;
      part.sums += strip * kTileRows;
      loops_.multiply_rows(
          tile_of(outputs.tile(strip, kTileRows), Span{0, matmul_.k}.tile(step, kTileColumns)),
          part, scratch);
    };
    // The weight is read in its own order, unless all of K is too much for the activations' cache.
    if (product.tokens * pitch_ <= kTaskTokens * kTilePitch) {
      for (int strip = 0; strip < strips; ++strip) {
        for (int step = 0; step < steps; ++step) multiply_tile(strip, step);
      }
    } else {
      for (int step = 0; step < steps; ++step) {
        for (int strip = 0; strip < strips; ++strip) multiply_tile(strip, step);
      }
    }
    for (int t = 0; t < product.tokens; ++t)
      apply_global_scales(outputs, product.sums + t * kSumPitch);
  }

  [[nodiscard]] WeightTile tile_of(const Span& rows, const Span& columns) const {
    const int64_t pitch = is_transposed_ ? matmul_.k : matmul_.m;
    return {.packed = weight_.packed ? &*weight_.packed : nullptr,
            .bnb = &weight_.bnb,
            .origin = origin_ + (weight_.packed ? rows.begin / kTileRows : rows.begin * pitch),
            .pitch = pitch,
            .rows = rows.length(),
            .column = static_cast<int>(columns.begin),
            .columns = columns.length()};
  }

  const Matmul& matmul_;
  const QuantizedWeight& weight_;
  const TileLoops& loops_ = inner_loops().tiles;
  OperandLoader loader_;
  int batch_;
  bool is_transposed_;  // K runs along the stored rows
  int padded_k_;
  int64_t pitch_;
  int most_tokens_;  // in one turn
  float* activations_;
  int64_t origin_ = 0;  // of the batch's first tile
  const int32_t* order_ = nullptr;
};

}  // namespace

void quantized_gemm(const ScaledMatmul& matmul, const QuantizedWeight& weight, const Block& block) {
  if (block.rows.length() == 0 || block.columns.length() == 0) return;
  QuantizedGemm(matmul, weight, block).run(block.columns);
}

}  // namespace wavefit::cpu
