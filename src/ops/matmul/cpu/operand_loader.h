// Reads a GEMM's operand as K-major floats, whatever its type and layout are.
#pragma once

#include <algorithm>
#include <cstring>

#include "backends/cpu/byte_values.h"
#include "backends/cpu/convert.h"
#include "backends/cpu/inner_loops.h"
#include "formats/preshuffle.h"
#include "ops/matmul/common/matmul.h"

namespace wavefit::cpu {

class OperandLoader {
 public:
  static constexpr int kMaxK = 512;
  static constexpr int kMaxRows = 64;

  // A buffer's padding also keeps rows out of each other's cache sets.
  struct alignas(64) Buffer {
    float values[kMaxK + kDotMultiple];
  };
  static constexpr int kPitch = sizeof(Buffer) / sizeof(float);

  // Some rows, and `length` of K from `k` on.
  struct Window {
    int batch;
    int64_t row;
    int rows;
    int64_t k;
    int length;
  };

  // Scales are left to the caller.
  OperandLoader(const MatrixStack& stack, FloatType type, const Encoding& encoding)
      : stack_(stack),
        type_(type),
        byte_values_(byte_values(encoding.type)),
        element_bytes_(byte_values_ == nullptr ? size_of(type) : 1),
        preshuffled_(encoding.preshuffled) {}

  // If so, it pays to read many rows at once.
  [[nodiscard]] bool is_mn_major() const {
    return stack_.row_stride == 1 && stack_.column_stride != 1;
  }

  // Leaves each row in a buffer of its own, followed by zeros up to a multiple of kDotMultiple.
  void read(const Window& window, Buffer* buffers) const {
    const bool mn_major = is_mn_major();
    if (mn_major) read_mn_major(window, buffers);
    for (int i = 0; i < window.rows; ++i) {
      float* values = buffers[i].values;
      if (preshuffled_) {
        read_preshuffled(window, window.row + i, values);
      } else if (!mn_major) {
        read_run(stack_.index(window.batch, window.row + i, window.k), stack_.column_stride,
                 window.length, values);
      }
      std::fill(values + window.length, values + round_up(window.length, kDotMultiple), 0.0F);
    }
  }

  // Widens `length` elements of an operand that is not preshuffled.
  void read_run(int64_t first, int64_t stride, int length, float* values) const {
    widen(static_cast<const uint8_t*>(stack_.data) + first * element_bytes_, stride, length,
          values);
  }

  // Many processors multiply subnormals a hundred times more slowly, so a row with tiny values is
  // scaled up by a power of two. Gives the factor that undoes it.
  double amplify(float* values, int length) const {
    constexpr float kGain = 0x1p48F;
    const bool may_be_tiny = byte_values_ == nullptr && type_ != FloatType::kFp16;
    length = round_up(length, kDotMultiple);
    if (!may_be_tiny || !loops_.has_tiny(values, length)) return 1.0;
    for (int i = 0; i < length; ++i) {
      // A subnormal's bits count steps of 2^-149, so it need not be multiplied as it is.
      const auto bits = bit_cast<uint32_t>(values[i]);
      const uint32_t subnormal = (bits & 0x7F800000U) == 0 ? bits & 0x7FFFFFFFU : 0;
      const float steps = static_cast<float>(static_cast<int32_t>(subnormal)) * 0x1p-101F;
      values[i] = bit_cast<float>(bit_cast<uint32_t>(bit_cast<float>(bits ^ subnormal) * kGain) |
                                  bit_cast<uint32_t>(steps));
    }
    return 1.0 / kGain;
  }

 private:
  // A window of a preshuffled operand starts at a 16-byte vector.
  void read_preshuffled(const Window& window, int64_t row, float* values) const {
    using preshuffle::kVectorBytes;
    const uint8_t* vector =
        static_cast<const uint8_t*>(stack_.data) +
        window.batch * stack_.batch_stride * element_bytes_ +
        preshuffle::offset(row, window.k * element_bytes_, stack_.row_stride * element_bytes_);
    alignas(kVectorBytes) uint8_t bytes[2 * kMaxK];
    for (int byte = 0; byte < window.length * element_bytes_;
         byte += kVectorBytes, vector += preshuffle::kCellBytes)
      std::memcpy(bytes + byte, vector, kVectorBytes);
    widen(bytes, 1, window.length, values);
  }

  void widen(const uint8_t* elements, int64_t stride, int length, float* values) const {
    if (byte_values_ != nullptr) {
      // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.ArraySubscript): it takes 0 for a size.
      for (int i = 0; i < length; ++i) values[i] = byte_values_[elements[i * stride]];
      return;
    }
    with_type(type_, [&]<class T>(T) {
      const T* source = reinterpret_cast<const T*>(elements);
      int i = 0;
      if (stride == 1 && sizeof(T) == 2) {
        i = length / kDotMultiple * kDotMultiple;
        loops_.widen(source, type_, i, values);
      } else if (stride == 1) {
        i = length;
        std::memcpy(values, source, sizeof(T) * length);
      }
      for (; i < length; ++i) values[i] = to_float(source[i * stride]);
    });
  }

  void read_mn_major(const Window& window, Buffer* buffers) const {
    constexpr int kAhead = 16;  // each run lies in another page, where no prefetcher follows
    Buffer scratch[kInterleavedRuns];
    for (int k = 0; k < window.length; k += kInterleavedRuns) {
      const float* runs[kInterleavedRuns];
      for (int i = 0; i < kInterleavedRuns; ++i) {
        const int64_t first =
            stack_.index(window.batch, window.row, window.k + min(k + i, window.length - 1));
        if (k + i + kAhead < window.length)
          prefetch(first + kAhead * stack_.column_stride, window.rows);
        read_run(first, 1, window.rows, scratch[i].values);
        runs[i] = scratch[i].values;
      }
      loops_.interleave(runs, window.rows, buffers[0].values + k, kPitch);
    }
  }

  void prefetch(int64_t first, int length) const {
    const char* start = static_cast<const char*>(stack_.data) + first * element_bytes_;
    for (int byte = 0; byte < length * element_bytes_; byte += 64) __builtin_prefetch(start + byte);
  }

  MatrixStack stack_;
  FloatType type_;
  const float* byte_values_;  // null unless the elements are 8-bit
  int element_bytes_;
  bool preshuffled_;
  const InnerLoops& loops_ = inner_loops();
};

}  // namespace wavefit::cpu
