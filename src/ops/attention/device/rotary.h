// Prepares one head of the new token: RMSNorm, then the rotary embedding.
#pragma once

#include "ops/attention/params.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/warp.h"

namespace wavefit {

// A warp calls this, and gets store(element, value) for each of its lanes' elements. Element i
// turns with element i + head size / 2, as in Llama.
template <class T, class Store>
WF_DEVICE void rotate_head(const AttentionOperands& p, const MatrixStack& heads, int batch,
                           int head, const Matrix& norm, bool rotates, const Store& store) {
  constexpr int kPairs = kMaxHeadSize / 2 / kWarpSize;  // of one lane
  const int lane = isa::thread_x() % kWarpSize;
  const int half = (p.head_size + 1) / 2;
  const auto element = [&](int i) { return lane + i / 2 * kWarpSize + i % 2 * half; };
  const auto exists = [&](int i) { return element(i & ~1) < half && element(i) < p.head_size; };
  const auto load = [&](bool wanted, const T* address) {
    return load_element(wanted ? address : static_cast<const T*>(isa::zeros()));
  };
  // All loads go out together, so that they wait for memory once.
  float x[2 * kPairs];
  float weight[2 * kPairs];
  float cos[2 * kPairs];
  float sin[2 * kPairs];
  float squares = 0.0F;
  WF_UNROLL
  for (int i = 0; i < 2 * kPairs; ++i) {
    x[i] = weight[i] = cos[i] = sin[i] = 0.0F;
    if (i / 2 * kWarpSize >= half) continue;
    x[i] = load(exists(i), heads.at<T>(batch, head, element(i)));
    weight[i] = load(exists(i) && norm.data != nullptr, norm.at<T>(0, element(i)));
    cos[i] = load(exists(i) && rotates, p.cos.at<T>(batch, element(i)));
    sin[i] = load(exists(i) && rotates, p.sin.at<T>(batch, element(i)));
  }
  if (norm.data != nullptr) {
    WF_UNROLL
    for (const float value : x) squares = isa::fma(value, value, squares);
    const float gain = isa::rsqrt(warp_sum(squares) / static_cast<float>(p.head_size) + p.eps);
    WF_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) x[i] *= gain * weight[i];
  }
  WF_UNROLL
  for (int i = 0; i < 2 * kPairs; ++i) {
    const float turned = isa::fma(x[i], cos[i], (i % 2 == 0 ? -x[i + 1] : x[i - 1]) * sin[i]);
    if (exists(i)) store(element(i), rotates ? turned : x[i]);
  }
}

}  // namespace wavefit
