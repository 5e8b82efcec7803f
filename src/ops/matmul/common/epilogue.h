// The arithmetic between a GEMM's accumulators and its output, for every kernel and the CPU. Each
// family has its own way to load the addends and to store the result.
#pragma once

#include "core/annotations.h"

namespace wavefit {

// A default one changes nothing, which is what the partials of split-K get.
struct Epilogue {
  bool accumulate;  // adds what the output held

  // The scales go together first, so that swap_ab does not change the result.
  WF_HOST_DEVICE static float scale(float accumulator, float a_scale, float b_scale) {
    return accumulator * (a_scale * b_scale);
  }

  // Turns scaled accumulators into the output's values. A `Row` is an array or a vector of floats.
  template <class Row, int Rows, class AddBias, class AddOutput>
  WF_HOST_DEVICE void apply(Row (&values)[Rows], const AddBias& add_bias,
                            const AddOutput& add_output) const {
    add_bias(values);
    if (accumulate) add_output(values);
  }

  // If so, a kernel may skip apply() and add the bias in its accumulators' own registers.
  [[nodiscard]] WF_HOST_DEVICE bool adds_only_bias() const { return !accumulate; }
};

}  // namespace wavefit
