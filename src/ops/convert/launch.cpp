#include "ops/convert/launch.h"

#include <cstring>

#include "backends/cpu/threads.h"
#include "ops/common/striding.h"

namespace wavefit {
namespace {

using preshuffle::kCellRows;
using preshuffle::kVectorBytes;

// Moves one row, to or from the matrix that starts at `matrix`.
void shuffle_row(const ShuffleOperands& operands, int64_t batch, int64_t row, uint8_t* matrix) {
  const int size = operands.element_bytes;
  const int64_t step = operands.plain.column_stride * size;
  const int64_t length = row < operands.rows ? operands.k * size : 0;
  for (int64_t byte = 0; byte < operands.pitch(); byte += kVectorBytes) {
    uint8_t* vector = matrix + preshuffle::offset(row, byte, operands.pitch());
    const int64_t bytes = clamp(length - byte, 0, kVectorBytes);
    if (!operands.inverse && bytes < kVectorBytes) std::memset(vector, 0, kVectorBytes);
    if (bytes == 0) continue;
    uint8_t* plain = static_cast<uint8_t*>(operands.plain.data) +
                     operands.plain.index(batch, row, byte / size) * size;
    if (operands.inverse) {
      std::memcpy(plain, vector, bytes);
    } else if (step == size) {
      std::memcpy(vector, plain, bytes);
    } else {
      for (int i = 0; i < bytes; ++i) vector[i] = plain[i / size * step + i % size];
    }
  }
}

}  // namespace

void shuffle(Gpu* gpu, const ShuffleOperands& operands, const Submission& submission) {
  if (gpu != nullptr)
    return gpu->launch(striding_launch("gemm_preshuffle", operands.vectors()), operands,
                       submission);
  const int64_t strips = ceil_div(operands.rows, kCellRows);
  cpu::run_tasks(operands.batches * strips, [&](int64_t task) {
    const int64_t batch = task / strips;
    uint8_t* matrix = operands.shuffled + batch * strips * kCellRows * operands.pitch();
    for (int i = 0; i < kCellRows; ++i)
      shuffle_row(operands, batch, task % strips * kCellRows + i, matrix);
  });
}

void convert_to_fnuz(Gpu* gpu, const FnuzOperands& operands, const Submission& submission) {
  if (gpu != nullptr) {
    const int64_t items = max(operands.count / 16, operands.scale_count);
    return gpu->launch(striding_launch("convert_to_fnuz", items), operands, submission);
  }
  constexpr int64_t kTaskBytes = 1 << 16;
  cpu::run_tasks(ceil_div(operands.count, kTaskBytes), [operands](int64_t task) {
    for (int64_t i = task * kTaskBytes; i < min((task + 1) * kTaskBytes, operands.count); ++i)
      operands.new_bytes[i] = static_cast<uint8_t>(fnuz_byte(operands.bytes[i]));
  });
  for (int64_t i = 0; i < operands.scale_count; ++i)
    operands.new_scales[i] = 2 * operands.scales[i];
}

}  // namespace wavefit
