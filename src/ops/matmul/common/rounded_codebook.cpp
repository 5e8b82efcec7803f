#include "ops/matmul/common/rounded_codebook.h"

#include <cmath>

#include "backends/cpu/convert.h"

namespace wavefit {
namespace {

// Which codes take this was chosen for normally distributed weights, and suits heavier tails too.
template <class T>
void round_to_farther(float& value) {
  T rounded = cpu::round_to<T>(value);
  rounded.bits += std::abs(cpu::to_float(rounded)) < std::abs(value) ? 1 : -1;
  value = cpu::to_float(rounded);
}

}  // namespace

Codebook rounded_codebook(Code4 code, FloatType type) {
  Codebook book = codebook(code);
  if (code == Code4::kNf4 && type == FloatType::kBf16) {
    round_to_farther<Bf16>(book.values[6]);
    round_to_farther<Bf16>(book.values[12]);
  }
  if (code == Code4::kNf4 && type == FloatType::kFp16) round_to_farther<Fp16>(book.values[5]);
  return book;
}

float stretch_codebook(GemmParams& params) {
  const bool is_nf4 = params.weight.code == Code4::kNf4;
  const float stretch = is_nf4 ? 1.1171875F : 1.5F;
  auto& values = params.codebook.values;
  for (float& value : values) value *= stretch;
  if (is_nf4 && params.matmul.type == FloatType::kBf16) round_to_farther<Bf16>(values[6]);
  if (is_nf4 && params.matmul.type == FloatType::kFp16) round_to_farther<Fp16>(values[6]);
  return 1 / stretch;
}

}  // namespace wavefit
