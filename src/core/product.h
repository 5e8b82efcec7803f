// A checked matrix product, as the API hands it to a back end and a back end to its kernels.
#pragma once

#include <cstdint>

#include "core/floats.h"

namespace wavefit {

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

// The axis that a grouped product's offsets divide.
enum class Ragged : uint8_t { kNone, kRows, kColumns, kDepth };

constexpr Ragged transposed(Ragged axis) {
  if (axis == Ragged::kRows) return Ragged::kColumns;
  return axis == Ragged::kColumns ? Ragged::kRows : axis;
}

// Kernels index each axis in 32 bits, with room to round it up.
inline constexpr int64_t kMaxProductExtent = (int64_t{1} << 31) - (1 << 16);
inline constexpr int64_t kMaxProductOutputs = int64_t{1} << 35;
inline constexpr int kMaxGroups = 4096;

// For each batch, out[rows, columns] = left[rows, depth] x right[columns, depth]^T + bias, and
// what `out` held if `accumulate`. The two operands look alike, so a planner may swap them. A row
// of either is called a line.
//
// With a ragged axis, batch g covers only ends[g - 1] to ends[g] of that axis, and the stacks that
// have the axis have a batch stride of 0. Rows or columns past the last end become zero, unless
// `accumulate` is set.
struct Product {
  MatrixStack left;  // of a 4-bit weight: null data, and strides in the flattened weight
  MatrixStack right;
  MatrixStack out;
  MatrixStack bias;     // [rows, columns] through strides of 0; null data if there is none
  const int32_t* ends;  // on the device
  int rows;
  int columns;
  int depth;
  int batches;
  FloatType type;  // of left and right
  FloatType out_type;
  FloatType bias_type;
  Ragged ragged;
  bool accumulate;

  // The same work, with the operands swapped.
  [[nodiscard]] Product transposed() const {
    Product other = *this;
    other.left = right;
    other.right = left;
    other.out = out.transposed();
    other.bias = bias.transposed();
    other.rows = columns;
    other.columns = rows;
    other.ragged = wavefit::transposed(ragged);
    return other;
  }

  [[nodiscard]] WF_HOST_DEVICE int ragged_length() const {
    if (ragged == Ragged::kDepth) return depth;
    return ragged == Ragged::kRows ? rows : columns;
  }

  // Whether neighbours in a row of `out` lie closer than neighbours in a column.
  [[nodiscard]] WF_HOST_DEVICE bool out_is_row_major() const {
    if (rows == 1 || columns == 1) return columns > 1;
    const auto step = [](int64_t stride) { return stride < 0 ? -stride : stride; };
    return step(out.column_stride) <= step(out.row_stride);
  }
};

}  // namespace wavefit
