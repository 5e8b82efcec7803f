// How an MMA's operand is spread over a wave's lanes, on any target.
#pragma once

#include "arch/target.h"

namespace wavefit {

// A fragment is the rows that one MMA takes, over one K step.
struct FragmentShape {
  Target target;
  int rows = 16;
  int k_width = 8;  // on AMD, the adjacent K elements that a lane holds

  [[nodiscard]] WF_HOST_DEVICE constexpr int lanes() const { return target.wave_size; }

  // Of one lane. On RDNA3 the two halves of the wave hold the same.
  [[nodiscard]] WF_HOST_DEVICE constexpr int elements() const {
    return target.repeats_operands() ? 16 : 8;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int lanes_per_row() const {
    return target.repeats_operands() ? 1 : lanes() / rows;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int k() const { return elements() * lanes_per_row(); }

  // On AMD. Any order of K will do, as long as both operands have it.
  [[nodiscard]] WF_HOST_DEVICE constexpr int k_of(unsigned lane, int element) const {
    return (element / k_width * lanes_per_row() + lane / rows % lanes_per_row()) * k_width +
           element % k_width;
  }
};

}  // namespace wavefit
