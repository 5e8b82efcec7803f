// The sums of a softmax in progress. Scores are in units of log2.
#pragma once

#include "isa/isa.h"

namespace wavefit {

// Below any score, but finite, so that the difference of two is a number.
inline constexpr float kNoScore = -1e30F;

// Of four neighbouring elements of a head.
struct SoftmaxSum {
  Vector<float, 4> sums = {};
  Vector<float, 2> state = {{kNoScore, 0.0F}};  // the largest score, and the total of the weights

  // Adds load(i), for each i below `count`, in order. `Batch` of the loads are in flight together.
  template <int Batch, class Load>
  WF_DEVICE static SoftmaxSum merge(int count, const Load& load) {
    SoftmaxSum all;
    WF_NO_UNROLL
    for (int first = 0; first < count; first += Batch) {
      SoftmaxSum partials[Batch];
      float largest = all.state[0];
      WF_UNROLL
      for (int i = 0; i < Batch; ++i) {
        if (first + i < count) partials[i] = load(first + i);
      }
      WF_UNROLL
      for (const SoftmaxSum& partial : partials) largest = max(largest, partial.state[0]);
      SoftmaxSum sum = {{}, {{largest, 0.0F}}};
      sum.add(all);
      WF_UNROLL
      for (const SoftmaxSum& partial : partials) sum.add(partial);
      all = sum;
    }
    return all;
  }

  // Its largest score is no larger than this one's.
  WF_DEVICE void add(const SoftmaxSum& other) {
    const float weight = isa::exp2(other.state[0] - state[0]);
    state[1] = isa::fma(other.state[1], weight, state[1]);
    WF_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = isa::fma(other.sums[i], weight, sums[i]);
  }
};

}  // namespace wavefit
