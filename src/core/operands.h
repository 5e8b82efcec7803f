// Checked operands, as the API hands them to a back end and a back end to its kernels.
#pragma once

#include <cstdint>

#include "core/floats.h"
#include "core/product.h"
#include "layout/four_bit.h"

namespace wavefit {

struct ByteRange {
  const uint8_t* begin;
  const uint8_t* end;
};

// Strides count elements.
struct Matrix {
  void* data;
  int64_t row_stride;
  int64_t column_stride;

  template <class T>
  [[nodiscard]] WF_HOST_DEVICE T* at(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }
};

struct Bias {
  const void* data;  // null when there is none
  int64_t stride;
  FloatType type;
};

// A weight in the format of layout/four_bit.h.
struct Weight4bit {
  uint8_t* packed;
  void* absmax;  // a float per block or, when nested, an index into nested_code
  float* nested_absmax;
  float* nested_code;  // null unless nested
  float* nested_offset;
  int64_t count;
  int block_shift;  // log2 of the block size
  Code4 code;

  [[nodiscard]] WF_HOST_DEVICE bool nested() const { return nested_code != nullptr; }
  [[nodiscard]] WF_HOST_DEVICE int64_t bytes() const { return (count + 1) / 2; }
  [[nodiscard]] WF_HOST_DEVICE int64_t blocks() const {
    return (count + (int64_t{1} << block_shift) - 1) >> block_shift;
  }
};

// A 4-bit weight that is stored [batches, lines, depth], or else [batches, depth, lines].
constexpr MatrixStack weight_stack(int64_t lines, int64_t depth, bool transpose) {
  return {nullptr, lines * depth, transpose ? depth : 1, transpose ? 1 : lines};
}

// out[m, n] = a[m, k] x W + bias, where the weight is stored [n, k] if `transpose`, else [k, n].
struct Gemm4Operands {
  Matrix a;
  Weight4bit weight;
  Bias bias;
  Matrix out;
  int64_t m;
  int n;
  int k;
  FloatType type;  // of a and out
  bool transpose;

  // As the GEMM family sees it, with the weight on the left. M must fit an int.
  [[nodiscard]] Product as_product() const {
    return {.left = weight_stack(n, k, transpose),
            .right = {a.data, 0, a.row_stride, a.column_stride},
            .out = {out.data, 0, out.column_stride, out.row_stride},
            .bias = {const_cast<void*>(bias.data), 0, bias.stride, 0},
            .ends = nullptr,
            .rows = n,
            .columns = static_cast<int>(m),
            .depth = k,
            .batches = 1,
            .type = type,
            .out_type = type,
            .bias_type = bias.type,
            .ragged = Ragged::kNone,
            .accumulate = false};
  }
};

// A contiguous tensor and its quantised form.
struct Codec4Operands {
  void* dense;
  FloatType type;
  Weight4bit weight;
};

}  // namespace wavefit
