#include <cmath>

#include "backends/cpu/convert.h"
#include "backends/cpu/threads.h"
#include "ops/norm/launch.h"

namespace wavefit::cpu {
namespace {

template <class T>
void take_row(const RowOperands& p, int64_t row) {
  const auto x = [&](int column) { return to_float(*p.x.at<T>(row, column)); };
  float gain = 1.0F;
  if (p.op == RowOp::kRmsNorm) {
    double squares = 0;
    for (int column = 0; column < p.columns; ++column) squares += x(column) * x(column);
    gain = static_cast<float>(1 / std::sqrt(squares / p.columns + p.eps));
  }
  const auto result = [&](int column) {
    const float own = x(column);
    const float first = p.op == RowOp::kRmsNorm ? own * gain : own / (1.0F + std::exp(-own));
    return round_to<T>(first * to_float(*p.factor.at<T>(row, column)));
  };
  if (p.scales == nullptr) {
    for (int column = 0; column < p.columns; ++column) *p.out.at<T>(row, column) = result(column);
    return;
  }
  uint32_t amax = 0;
  for (int column = 0; column < p.columns; ++column)
    amax = max(amax, magnitude_bits(to_float(result(column))));
  const float scale = p.scales[row] = scale_for(bit_cast<float>(amax), p.format);
  for (int column = 0; column < p.columns; ++column) {
    const float value = to_float(result(column)) / scale;
    *p.out.at<uint8_t>(row, column) =
        p.format.type == Type8::kInt8 ? round_to_int8(value) : round_to_fp8(value, p.format);
  }
}

}  // namespace

void run_rows(const RowOperands& operands) {
  with_type(operands.type, [&]<class T>(T) {
    run_tasks(operands.rows, [&](int64_t row) { take_row<T>(operands, row); });
  });
}

}  // namespace wavefit::cpu
