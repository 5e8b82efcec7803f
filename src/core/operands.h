// Checked operands, as the API hands them to a back end and a back end to its kernels.
#pragma once

#include <cstdint>

#include "core/floats.h"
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
};

// A contiguous tensor and its quantised form.
struct Codec4Operands {
  void* dense;
  FloatType type;
  Weight4bit weight;
};

}  // namespace wavefit
