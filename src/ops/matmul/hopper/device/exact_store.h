// What the epilogues of both Hopper kernels share: the store that takes any output, and the
// addition of a staged old output.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/common/device/epilogue.h"

namespace wavefit {

inline constexpr int kExactStagingBytes = 2048;

// For fp32 results, unaligned ones and a bias that is a matrix. A warp's 16 rows pass through its
// `staging` unrounded, 32 columns at a time. A lane takes `Vectors` at once, as registers allow.
template <bool RowMajor, int Vectors, int MaxWidth, class Output>
WF_DEVICE void store_exactly(const isa::WideAccumulators<MaxWidth>& acc, int columns, int first_row,
                             int staging, const Output& output) {
  constexpr int kColumns = kExactStagingBytes / (16 * 4);
  constexpr int kInnerLanes = (RowMajor ? kColumns : 16) / kFloat4Size;
  const auto at = [staging](int offset) { return staging + (offset ^ (offset >> 2 & 0x60)); };
  WF_NO_UNROLL
  for (int column = 0; column < columns; column += kColumns) {
    int lane = isa::fresh_lane();
    WF_UNROLL
    for (int first = 0; first < MaxWidth / 2; first += kColumns / 2) {
      if (2 * first != column) continue;
      const int own = RowMajor ? lane / 4 * 128 + lane % 4 * 8 : lane % 4 * 128 + lane / 4 * 4;
      const float* values = acc.values + first;
      WF_UNROLL
      for (int i = 0; i < kColumns / 2; i += RowMajor ? 2 : 1) {
        if constexpr (RowMajor) {
          isa::store_shared(at(own + i / 4 * 32) + i % 4 * 512,
                            Vector<float, 2>{{values[i], values[i + 1]}});
        } else {
          isa::store_shared(at(own + i % 2 * 64 + i / 2 % 2 * 32) + i / 4 * 512, values[i]);
        }
      }
    }
    isa::warp_barrier();
    WF_NO_UNROLL
    for (int first = 0; first < 4; first += Vectors) {
      if (!RowMajor && column + 8 * first >= columns) break;
      lane = isa::fresh_lane();
      Float4 vectors[Vectors];
      WF_UNROLL
      for (int i = 0; i < Vectors; ++i)
        vectors[i] = isa::load_shared<Float4>(at(16 * lane) + 512 * (first + i));
      // `output` is asked again, or the addresses that the compiler hoists would spill.
      finish_vectors<true>(
          vectors, output(),
          {(RowMajor ? first_row : column) + (first * kWarpSize + lane) / kInnerLanes,
           (RowMajor ? column : first_row) + lane % kInnerLanes * kFloat4Size,
           kWarpSize / kInnerLanes});
    }
    isa::warp_barrier();
  }
}

// Adds 16 x 16 staged values to the warp's eight accumulators for them. `address` is this lane's
// for ldmatrix.
template <class T, bool RowMajor>
WF_DEVICE void add_staged(float* acc, int address) {
  const Words<4> pairs =
      RowMajor ? isa::load_matrices(address) : isa::load_matrices_transposed(address);
  WF_UNROLL
  for (int i = 0; i < 8; ++i) isa::add_in_place(acc[i], element_of<T>(pairs, i));
}

}  // namespace wavefit
