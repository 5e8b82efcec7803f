// A checked GEMM, as the API hands it to a back end and a back end to its kernels.
#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "formats/eight_bit.h"
#include "formats/quantized_weight.h"
#include "ops/matmul/common/epilogue.h"

namespace wavefit {

// The axis that a grouped GEMM's offsets divide.
enum class Ragged : uint8_t { kNone, kM, kN, kK };

constexpr Ragged transposed(Ragged axis) {
  if (axis == Ragged::kM) return Ragged::kN;
  return axis == Ragged::kN ? Ragged::kM : axis;
}

// Kernels index each axis in 32 bits, with room to round it up.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 16);
inline constexpr int64_t kMaxOutputs = int64_t{1} << 35;
inline constexpr int kMaxGroups = 4096;

// For each batch, out[m, n] = mma_a[m, k] x mma_b[n, k]^T + bias, plus what `out` held if the
// epilogue accumulates. The two operands look alike, so a planner may swap them.
//
// With a ragged axis, batch g covers only ends[g - 1] to ends[g] of that axis, and the stacks that
// have the axis have a batch stride of 0. Rows or columns past the last end become zero, unless the
// epilogue accumulates.
struct Matmul {
  MatrixStack mma_a;  // of a 4-bit weight: see QuantizedWeight::stack
  MatrixStack mma_b;
  MatrixStack out;
  MatrixStack bias;     // [m, n] through strides of 0; null data if there is none
  const int32_t* ends;  // on the device
  int m;
  int n;
  int k;
  int batches;
  FloatType type;  // of mma_a and mma_b
  FloatType out_type;
  FloatType bias_type;
  Ragged ragged;
  Epilogue epilogue;

  // The same work, with the operands swapped.
  [[nodiscard]] Matmul transposed() const {
    Matmul other = *this;
    other.mma_a = mma_b;
    other.mma_b = mma_a;
    other.out = out.transposed();
    other.bias = bias.transposed();
    other.m = n;
    other.n = m;
    other.ragged = wavefit::transposed(ragged);
    return other;
  }

  // mma_b, when mma_a is a 4-bit weight. A single row gets an aligned stride, as any would do.
  [[nodiscard]] Matrix activations() const {
    return {mma_b.data, n > 1 ? mma_b.row_stride : (int64_t{k} + 7) / 8 * 8, mma_b.column_stride};
  }

  [[nodiscard]] WF_HOST_DEVICE int ragged_length() const {
    if (ragged == Ragged::kK) return k;
    return ragged == Ragged::kM ? m : n;
  }

  // Whether neighbours in a row of `out` lie closer than neighbours in a column.
  [[nodiscard]] WF_HOST_DEVICE bool out_is_row_major() const {
    if (m == 1 || n == 1) return n > 1;
    const auto step = [](int64_t stride) { return stride < 0 ? -stride : stride; };
    return step(out.column_stride) <= step(out.row_stride);
  }
};

// How an 8-bit GEMM's scales vary. A 16-bit one has none.
enum class ScaleKind : uint8_t {
  kNone,
  kPerRow,  // constant along K, and both row shifts are 0
  kBlocks,  // with each kScaleBlock of K; the weight's row shift is 7 and the other's 0
};

inline constexpr int kScaleBlockShift = 7;
static_assert(1 << kScaleBlockShift == kScaleBlock);

// The greatest K at which int8 products cannot overflow an int32 accumulator.
inline constexpr int kMaxInt8K = (1 << 17) - 1;

// What an operand's stored elements mean.
struct Encoding {
  MatrixStack scales;  // fp32 [rows >> row_shift, k / kScaleBlock], with any strides
  ElementType type;
  uint8_t row_shift;

  // In the order of formats/preshuffle.h, on 16 bytes. The operand's strides are then those of a
  // contiguous stack of the padded sizes.
  bool preshuffled;

  [[nodiscard]] WF_HOST_DEVICE const float* scale(int batch, int64_t row, int block) const {
    return scales.at<const float>(batch, row >> row_shift, block);
  }
};

// Each product of two elements is multiplied by both their scales. The operands are both FP8 of one
// family (e4m3 and e5m2 may mix), or else of one type. If they are 8-bit, `type` is unused, K is
// neither 0 nor ragged, and both have scales.
//
// The scales are not in Matmul, because a list uploads a Matmul for each entry.
struct ScaledMatmul : Matmul {
  Encoding a_encoding = {};
  Encoding b_encoding = {};
  ScaleKind scale_kind = ScaleKind::kNone;

  ScaledMatmul() : Matmul() {}

  // NOLINTNEXTLINE(google-explicit-constructor): a plain GEMM is one with no scales.
  ScaledMatmul(const Matmul& plain) : Matmul(plain) {
    a_encoding.type = b_encoding.type = element_type(type);
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  [[nodiscard]] ScaledMatmul transposed() const {
    ScaledMatmul other = Matmul::transposed();
    other.a_encoding = b_encoding;
    other.b_encoding = a_encoding;
    other.scale_kind = scale_kind;
    return other;
  }
};

}  // namespace wavefit
