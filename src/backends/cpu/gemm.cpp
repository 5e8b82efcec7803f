#include "backends/cpu/convert.h"
#include "backends/cpu/cpu.h"
#include "backends/cpu/run_decoder.h"
#include "backends/cpu/threads.h"

namespace wavefit::cpu {
namespace {

float element(const MatrixStack& stack, FloatType type, int batch, int row, int column) {
  return with_type(type, [&]<class T>(T) { return to_float(*stack.at<T>(batch, row, column)); });
}

}  // namespace

void gemm(const Product& p, const Weight4bit* weight) {
  const auto left = [&](int batch, int row, int k) {
    if (weight == nullptr) return element(p.left, p.type, batch, row, k);
    RunDecoder::Buffer buffer;
    return *RunDecoder(*weight).decode(p.left.index(batch, row, k), 1, buffer);
  };
  const bool has_tail = !p.accumulate && p.ragged != Ragged::kNone && p.ragged != Ragged::kDepth;
  for (int batch = 0; batch < p.batches + (has_tail ? 1 : 0); ++batch) {
    const bool tail = batch == p.batches;
    const auto begin = [&](Ragged axis) {
      return p.ragged == axis && batch > 0 ? p.ends[batch - 1] : 0;
    };
    const auto end = [&](Ragged axis, int length) {
      return p.ragged == axis && !tail ? p.ends[batch] : length;
    };
    run_tasks(end(Ragged::kRows, p.rows) - begin(Ragged::kRows), [&](int64_t task) {
      const int row = begin(Ragged::kRows) + static_cast<int>(task);
      for (int c = begin(Ragged::kColumns); c < end(Ragged::kColumns, p.columns); ++c) {
        float sum = 0.0F;
        for (int k = begin(Ragged::kDepth); !tail && k < end(Ragged::kDepth, p.depth); ++k)
          sum += left(batch, row, k) * element(p.right, p.type, batch, c, k);
        if (!tail && p.bias.data != nullptr) sum += element(p.bias, p.bias_type, batch, row, c);
        if (p.accumulate) sum += element(p.out, p.out_type, batch, row, c);
        with_type(p.out_type, [&]<class T>(T) { *p.out.at<T>(batch, row, c) = round_to<T>(sum); });
      }
    });
  }
}

}  // namespace wavefit::cpu
