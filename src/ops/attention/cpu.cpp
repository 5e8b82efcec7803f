#include <array>
#include <cmath>

#include "backends/cpu/convert.h"
#include "backends/cpu/threads.h"
#include "ops/attention/launch.h"

namespace wavefit::cpu {
namespace {

using Head = std::array<float, kMaxHeadSize>;

// RMSNorm, then the rotary embedding.
template <class T>
Head rotated(const AttentionOperands& p, const MatrixStack& heads, int batch, int head,
             const Matrix& norm) {
  Head x{};
  double squares = 0;
  for (int i = 0; i < p.head_size; ++i) {
    x[i] = to_float(*heads.at<T>(batch, head, i));
    squares += x[i] * x[i];
  }
  if (norm.data != nullptr) {
    const auto gain = static_cast<float>(1 / std::sqrt(squares / p.head_size + p.eps));
    for (int i = 0; i < p.head_size; ++i) x[i] *= gain * to_float(*norm.at<T>(0, i));
  }
  if (p.cos.data == nullptr) return x;
  Head turned{};
  const int half = p.head_size / 2;
  for (int i = 0; i < p.head_size; ++i) {
    turned[i] = x[i] * to_float(*p.cos.at<T>(batch, i)) +
                (i < half ? -x[i + half] : x[i - half]) * to_float(*p.sin.at<T>(batch, i));
  }
  return turned;
}

// Eight partial sums, so that the compiler may use vectors.
template <class T>
float dot(const Head& query, const T* key, int size) {
  float sums[8] = {};
  int i = 0;
  for (; i + 8 <= size; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += query[i + j] * to_float(key[i + j]);
  }
  float total = 0.0F;
  for (; i < size; ++i) total += query[i] * to_float(key[i]);
  for (const float sum : sums) total += sum;
  return total;
}

template <class T>
void attend(const AttentionOperands& p, int batch, int head, int position) {
  Head query = rotated<T>(p, p.q, batch, head, p.q_norm);
  for (float& element : query) element = to_float(round_to<T>(element));
  const int kv_head = head / p.group;
  const int start = p.starts.data == nullptr ? 0 : p.starts.data[batch * p.starts.stride];
  Head sums{};
  float largest = -INFINITY;
  float total = 0.0F;
  for (int seen = p.first_seen(position, start); seen <= position; ++seen) {
    const float score = p.scale * dot(query, p.k_cache.at<T>(batch, kv_head, seen), p.head_size);
    if (score > largest) {
      const float kept = std::exp(largest - score);
      for (int i = 0; i < p.head_size; ++i) sums[i] *= kept;
      total *= kept;
      largest = score;
    }
    const float weight = std::exp(score - largest);
    const T* value = p.v_cache.at<T>(batch, kv_head, seen);
    for (int i = 0; i < p.head_size; ++i) sums[i] += weight * to_float(value[i]);
    total += weight;
  }
  for (int i = 0; i < p.head_size; ++i) *p.out.at<T>(batch, head, i) = round_to<T>(sums[i] / total);
}

}  // namespace

void run_attention(const AttentionOperands& p) {
  const auto position = [&](int batch) { return p.positions.data[batch * p.positions.stride]; };
  with_type(p.type, [&]<class T>(T) {
    for (int index = 0; index < p.batch * p.kv_heads; ++index) {
      const int batch = index / p.kv_heads;
      const int head = index % p.kv_heads;
      const Head key = rotated<T>(p, p.k, batch, head, p.k_norm);
      for (int i = 0; i < p.head_size; ++i) {
        p.k_cache.at<T>(batch, head, position(batch))[i] = round_to<T>(key[i]);
        p.v_cache.at<T>(batch, head, position(batch))[i] = *p.v.at<T>(batch, head, i);
      }
    }
    run_tasks(int64_t{p.batch} * p.heads, [&](int64_t index) {
      const auto batch = static_cast<int>(index / p.heads);
      attend<T>(p, batch, static_cast<int>(index % p.heads), position(batch));
    });
  });
}

}  // namespace wavefit::cpu
