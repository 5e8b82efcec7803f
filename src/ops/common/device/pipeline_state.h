#pragma once

#include "core/annotations.h"

namespace wavefit {

// A thread's stage in a pipeline, and the parity of the barrier phase that fills it.
struct PipelineState {
  int stage = 0;
  int parity = 0;

  WF_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }

  // `step` is at most `stages`.
  WF_DEVICE void advance(int stages, int step) {
    stage += step;
    if (stage < stages) return;
    stage -= stages;
    parity ^= 1;
  }
};

}  // namespace wavefit
