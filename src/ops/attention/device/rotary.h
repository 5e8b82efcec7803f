// Prepares one head of the new token: RMSNorm, then the rotary embedding.
#pragma once

#include "ops/attention/params.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/warp.h"

namespace wavefit {

// A warp holds the head. Element i turns with element i + head size / 2, as in Llama. Loading and
// computing are apart, so that other loads can go out between them.
template <class T, int MaxSize>
class NewHead {
 public:
  WF_DEVICE NewHead(const AttentionOperands& p, const MatrixStack& heads, int batch, int head,
                    const Matrix& norm, bool rotates)
      : size_(p.head_size), is_normalized_(norm.data != nullptr), rotates_(rotates) {
    WF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      x_[i] = isa::load_if<T>(exists(i), heads.at<T>(batch, head, element(i)));
      weight_[i] = isa::load_if<T>(exists(i) && is_normalized_, norm.at<T>(0, element(i)));
      cos_[i] = isa::load_if<T>(exists(i) && rotates, p.cos.at<T>(batch, element(i)));
      sin_[i] = isa::load_if<T>(exists(i) && rotates, p.sin.at<T>(batch, element(i)));
    }
  }

  // Calls store(element, value) for each of the lane's elements.
  template <class Store>
  WF_DEVICE void rotate(float eps, const Store& store) const {
    float x[kCount];
    float squares = 0.0F;
    WF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      x[i] = isa::to_float(x_[i]);
      squares = isa::fma(x[i], x[i], squares);
    }
    if (is_normalized_) {
      const float mean = warp_sum(squares) * isa::reciprocal(static_cast<float>(size_));
      WF_UNROLL
      for (int i = 0; i < kCount; ++i) x[i] *= isa::rsqrt(mean + eps) * isa::to_float(weight_[i]);
    }
    WF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float other = (i % 2 == 0 ? -x[i ^ 1] : x[i ^ 1]) * isa::to_float(sin_[i]);
      if (exists(i))
        store(element(i), rotates_ ? isa::fma(x[i], isa::to_float(cos_[i]), other) : x[i]);
    }
  }

 private:
  static constexpr int kCount = MaxSize / kWarpSize;

  [[nodiscard]] WF_DEVICE int element(int i) const {
    return isa::thread_x() % kWarpSize + i / 2 * kWarpSize + i % 2 * ((size_ + 1) / 2);
  }
  [[nodiscard]] WF_DEVICE bool exists(int i) const {
    return element(i & ~1) < (size_ + 1) / 2 && element(i) < size_;
  }

  int size_;
  bool is_normalized_;
  bool rotates_;
  T x_[kCount];
  T weight_[kCount];
  T cos_[kCount];
  T sin_[kCount];
};

}  // namespace wavefit
