// The kernels before and after the unaligned Hopper 4-bit GEMM.
#pragma once

#include "ops/common/device/striding.h"
#include "ops/common/tiles.h"
#include "ops/matmul/gemm4/device/finish.h"

namespace wavefit {

// A thread makes one vector of a token, in every copy.
struct Gemm4ShiftTokens {
  using Params = ShiftTokensParams;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    const int row_vectors = p.shifted.pitch / 8;
    const int vectors = p.tokens * row_vectors;
    isa::pdl_launch_dependents();  // that one takes whole units, so PDL cannot crowd them
    stride_over(vectors, [&](int64_t index) {
      const int token = static_cast<int>(index) / row_vectors;
      const int first = 8 * (static_cast<int>(index) - token * row_vectors);
      // Loads all the elements at once, since memory latency is most of this kernel's time.
      const auto* row = p.a.at<uint16_t>(token, 0);
      const Words<4> before = gather_vector(row, p.a.column_stride, first - 8, p.k);
      const Words<4> own = gather_vector(row, p.a.column_stride, first, p.k);
      Words<4>* target = static_cast<Words<4>*>(p.copies) + index;
      isa::store(target, own);
      WF_NO_UNROLL
      for (int zeros = p.shifted.step; zeros < 8; zeros += p.shifted.step) {
        target += vectors;
        isa::store(target, shift_bytes(before, own, 16 - 2 * zeros));
      }
    });
  }
};

// Adds the partials in a fixed order, then the bias, and rounds once. The grid has a thread for
// each column along x, and a workgroup for each eight tokens along y.
template <class T>
struct Gemm4UnalignedReduce {
  using Params = Gemm4TileParams;
  static constexpr int kMaxThreads = kReduceThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    isa::pdl_wait();
    const int column = isa::workgroup_x() * kMaxThreads + isa::thread_index();
    const int first_token = isa::workgroup_y() * UnalignedPartials::kTokens;
    if (column >= p.n) return;
    const UnalignedPartials layout = {static_cast<int>(p.m), p.n};
    const float bias = load_bias(p.bias, column);
    float acc[UnalignedPartials::kTokens] = {};
    WF_UNROLL_BY(2)
    for (int split = 0; split < p.schedule.splits; ++split) {
      const float* partial = p.partials + layout.index(split, first_token, column);
      WF_UNROLL
      for (int first = 0; first < UnalignedPartials::kTokens; first += 4) {
        const auto four = isa::load<Vector<float, 4>>(partial + first);
        WF_UNROLL
        for (int i = 0; i < 4; ++i) acc[first + i] += four[i];
      }
    }
    finish_column<T>(p, acc, bias, first_token, column, static_cast<int>(p.m) - first_token);
  }
};

}  // namespace wavefit
