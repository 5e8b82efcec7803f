// Reads a product's operand as floats, along its depth, whatever its type and layout are.
#pragma once

#include "backends/cpu/convert.h"
#include "backends/cpu/run_decoder.h"

namespace wavefit::cpu {

class LineReader {
 public:
  static constexpr int kMostDepth = RunDecoder::kMaxRun;
  static constexpr int kMostLines = 64;

  // A buffer's padding also keeps lines out of each other's cache sets.
  static constexpr int kPitch = sizeof(RunDecoder::Buffer) / sizeof(float);

  // Some lines, and some of their depth.
  struct Window {
    int batch;
    int64_t line;
    int lines;
    int64_t k;
    int depth;
  };

  // `decoder` is null unless the operand is a 4-bit weight.
  LineReader(const MatrixStack& stack, FloatType type, const RunDecoder* decoder)
      : stack_(stack), type_(type), decoder_(decoder) {}

  // Whether neighbouring lines touch, so that it pays to read many at once.
  [[nodiscard]] bool runs_across() const {
    return stack_.row_stride == 1 && stack_.column_stride != 1;
  }

  // Leaves each line in a buffer of its own, followed by zeros up to a multiple of kDotMultiple.
  // `starts` get where: at the buffer's beginning, except for a 4-bit weight.
  void read(const Window& window, RunDecoder::Buffer* buffers, const float** starts) const {
    const bool across = runs_across();
    if (across) read_across(window, buffers);
    for (int i = 0; i < window.lines; ++i) {
      const int64_t first = stack_.index(window.batch, window.line + i, window.k);
      float* values = buffers[i].values;
      starts[i] = across ? values : read_run(first, stack_.column_stride, window.depth, buffers[i]);
      if (starts[i] == values)
        std::fill(values + window.depth, values + round_up(window.depth, kDotMultiple), 0.0F);
    }
  }

 private:
  const float* read_run(int64_t first, int64_t stride, int length,
                        RunDecoder::Buffer& buffer) const {
    if (decoder_ != nullptr) return decoder_->decode(first, length, buffer);
    with_type(type_, [&]<class T>(T) {
      const T* source = static_cast<const T*>(stack_.data) + first;
      int i = 0;
      if (stride == 1 && sizeof(T) == 2) {
        i = length / kDotMultiple * kDotMultiple;
        loops_.widen(source, type_, i, buffer.values);
      } else if (stride == 1) {
        i = length;
        std::memcpy(buffer.values, source, sizeof(T) * length);
      }
      for (; i < length; ++i) buffer.values[i] = to_float(source[i * stride]);
    });
    return buffer.values;
  }

  void read_across(const Window& window, RunDecoder::Buffer* buffers) const {
    constexpr int kAhead = 16;  // each run lies in another page, where no prefetcher follows
    RunDecoder::Buffer scratch[kTurnedRuns];
    for (int k = 0; k < window.depth; k += kTurnedRuns) {
      const float* runs[kTurnedRuns];
      for (int i = 0; i < kTurnedRuns; ++i) {
        const int64_t first =
            stack_.index(window.batch, window.line, window.k + lesser(k + i, window.depth - 1));
        if (k + i + kAhead < window.depth)
          prefetch(first + kAhead * stack_.column_stride, window.lines);
        runs[i] = read_run(first, 1, window.lines, scratch[i]);
      }
      loops_.turn(runs, window.lines, buffers[0].values + k, kPitch);
    }
  }

  void prefetch(int64_t first, int length) const {
    if (decoder_ != nullptr) {
      decoder_->prefetch(first);
      return;
    }
    const char* start = static_cast<const char*>(stack_.data) + first * size_of(type_);
    for (int byte = 0; byte < length * size_of(type_); byte += 64) __builtin_prefetch(start + byte);
  }

  MatrixStack stack_;
  FloatType type_;
  const RunDecoder* decoder_;
  const InnerLoops& loops_ = inner_loops();
};

}  // namespace wavefit::cpu
