// The kernels before and after a Hopper 4-bit GEMM whose rows are taken a phase at a time.
#pragma once

#include "ops/common/device/striding.h"
#include "ops/common/tiles.h"
#include "ops/matmul/gemm4/params.h"

namespace wavefit {

// A thread makes one vector of a token, in every copy.
struct Gemm4ShiftTokens {
  using Params = ShiftTokensParams;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    const int line_vectors = p.shifted.pitch / 8;
    const int vectors = p.tokens * line_vectors;
    isa::let_next_kernel_start();  // which takes whole units, so it cannot crowd them
    stride_over(vectors, [&](int64_t index) {
      const int token = static_cast<int>(index) / line_vectors;
      const int first = 8 * (static_cast<int>(index) - token * line_vectors);
      // Single elements, all at once, since the wait for memory is most of this kernel's time.
      const auto* line = p.a.at<uint16_t>(token, 0);
      const Words<4> before = gather_vector(line, p.a.column_stride, first - 8, p.k);
      const Words<4> own = gather_vector(line, p.a.column_stride, first, p.k);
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

// Adds the parts in a fixed order, then the bias, and rounds once. The grid has a thread for each
// column along x, and a workgroup for each eight tokens along y.
template <class T>
struct Gemm4JoinPhases {
  using Params = Gemm4TileParams;
  static constexpr int kMaxThreads = kJoinThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::let_next_kernel_start();
    isa::wait_for_earlier_kernels();
    const int column = isa::workgroup_x() * kMaxThreads + isa::thread_index();
    const int first_token = isa::workgroup_y() * PhasedSums::kTokens;
    if (column >= p.n) return;
    const PhasedSums layout = {static_cast<int>(p.m), p.n};
    const float bias = load_bias(p.bias, column);
    float totals[PhasedSums::kTokens] = {};
    WF_UNROLL_BY(2)
    for (int split = 0; split < p.schedule.splits; ++split) {
      const float* sums = p.partials + layout.index(split, first_token, column);
      WF_UNROLL
      for (int first = 0; first < PhasedSums::kTokens; first += 4) {
        const auto four = isa::load<Vector<float, 4>>(sums + first);
        WF_UNROLL
        for (int i = 0; i < 4; ++i) totals[first + i] += four[i];
      }
    }
    T* target = p.out.at<T>(first_token, column);
    WF_UNROLL
    for (int i = 0; i < PhasedSums::kTokens; ++i, target += p.out.row_stride)
      isa::store_if(first_token + i < p.m, target, round_to<T>(p.epilogue.apply(totals[i], bias)));
  }
};

}  // namespace wavefit
