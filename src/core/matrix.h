// Views of memory, as kernels take them.
#pragma once

#include <cstdint>

#include "core/floats.h"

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

// Strides count elements. A stride of 0 repeats.
struct MatrixStack {
  void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] WF_HOST_DEVICE int64_t index(int64_t batch, int64_t row, int64_t column) const {
    return batch * batch_stride + row * row_stride + column * column_stride;
  }
  template <class T>
  [[nodiscard]] WF_HOST_DEVICE T* at(int64_t batch, int64_t row, int64_t column) const {
    return static_cast<T*>(data) + index(batch, row, column);
  }
  void advance(int64_t elements, FloatType type) {
    data = static_cast<char*>(data) + elements * size_of(type);
  }
  [[nodiscard]] MatrixStack transposed() const {
    return {data, batch_stride, column_stride, row_stride};
  }
};

}  // namespace wavefit
