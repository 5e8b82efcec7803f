// The split-K reduction: adds the partials in a fixed order, then the bias, and rounds once.
#pragma once

#include "ops/common/tiles.h"
#include "ops/matmul/gemm4/device/finish.h"

namespace wavefit {

// The grid has a thread for each column along x, and a workgroup for each token along y.
template <class T>
struct Gemm4SplitKReduce {
  using Params = Gemm4TileParams;
  static constexpr int kMaxThreads = kReduceThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    isa::pdl_wait();
    const int column = isa::workgroup_x() * kMaxThreads + isa::thread_index();
    const int token = isa::workgroup_y();
    if (column >= p.n) return;
    const float bias = load_bias(p.bias, column);
    constexpr int kBatch = 8;
    float acc = 0.0F;
    WF_NO_UNROLL
    for (int first = 0; first < p.schedule.splits; first += kBatch) {
      float partials[kBatch] = {};
      WF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= p.schedule.splits) continue;
        partials[i] = isa::load<float>(p.partials + ((first + i) * p.m + token) * p.n + column);
      }
      WF_UNROLL
      for (const float partial : partials) acc += partial;
    }
    finish_column<T>(p, {acc}, bias, token, column);
  }
};

}  // namespace wavefit
