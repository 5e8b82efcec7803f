// Takes a tile's sums through shared memory to the epilogue, so that its stores are long runs
// whichever way the output lies.
#pragma once

#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/portable/device/fragments.h"

namespace wavefit::portable {

// Writes the wave's fragments that lie in the pass that starts at column `first`.
template <PortableShape S>
WF_DEVICE void stage_sums(const WaveSums<S>& sums, const Seat& seat, int first, int shared) {
  using Sums = FragmentSums<S.fragment>;
  constexpr OperandTile kLeft = S.mma_a();
  constexpr OperandTile kRight = S.mma_b();
  constexpr SharedTile kLayout = staged_sums(S.fragment.target);
  // Fragments whose columns alternate are written together.
  constexpr int kTogether = kRight.reader() == Reader::kAcrossFragments ? kRight.fragments() : 1;
  constexpr int kWidth = kTogether * Sums::kNeighbours;
  const auto offset = [&](int row, unsigned column) {
    return kLayout.offset(row, 4 * (column % kPassColumns));
  };
  const int own = offset(kLeft.line_of(seat.down, 0, Sums::row_of(seat.lane, 0)),
                         kRight.line_of(seat.across, 0, Sums::column_of(seat.lane, 0)));
  WF_UNROLL
  for (int column = 0; column < kRight.fragments(); column += kTogether) {
    if ((kRight.line_of(seat.across, column, 0) & -kPassColumns) != first) continue;
    WF_UNROLL
    for (int row = 0; row < kLeft.fragments(); ++row) {
      WF_UNROLL
      for (int i = 0; i < Sums::kCount; i += Sums::kNeighbours) {
        Vector<float, kWidth> values;
        WF_UNROLL
        for (int j = 0; j < kWidth; ++j)
          values[j] = sums.at[row][column + j / Sums::kNeighbours][i + j % Sums::kNeighbours];
        const int distance = offset(kLeft.line_of(0, row, Sums::row_of(0, i)),
                                    kRight.line_of(0, column, Sums::column_of(0, i)));
        isa::store_shared(shared + kLayout.combine(own, distance), values);
      }
    }
  }
}

// Finishes 4 x 4 block `index` of a pass. Each 16 threads take blocks that are neighbours in the
// output, and the next 16 are eight blocks further, which keeps them off each other's banks.
template <Target F, bool MayCheck>
WF_DEVICE void finish_block(const OutputTile& output, bool checks, unsigned index, int first,
                            int shared) {
  constexpr SharedTile kLayout = staged_sums(F);
  const int along = index % 16 * kFloat4Size;
  const int beside = exchange_bits(index / 16 % 16, 0, 3) * kFloat4Size;
  const int row = index / 256 * 64 + (output.row_major ? beside : along);
  const int column = output.row_major ? along : beside;
  const epilogue::VectorCoords places = {output.row_major ? row : first + column,
                                         output.row_major ? first + column : row, 1};
  if (places.outer >= output.outer || places.inner >= output.inner) return;
  Float4 rows[kFloat4Size];
  WF_UNROLL
  for (int i = 0; i < kFloat4Size; ++i) {
    rows[i] = isa::load_shared<Float4>(
        shared + kLayout.combine(kLayout.offset(row, 4 * column), kLayout.offset(i, 0)));
  }
  Float4 runs[kFloat4Size];
  WF_UNROLL
  for (int i = 0; i < kFloat4Size * kFloat4Size; ++i) {
    const float straight = rows[i / kFloat4Size][i % kFloat4Size];
    const float turned = rows[i % kFloat4Size][i / kFloat4Size];
    runs[i / kFloat4Size][i % kFloat4Size] = output.row_major ? straight : turned;
  }
  if (MayCheck && checks) {
    // A run at a time keeps the checks' registers few.
    WF_NO_UNROLL
    for (int i = 0; i < kFloat4Size; ++i) {
      Float4 run[1] = {runs[0]};
      finish_vectors<true>(run, output, {places.outer + i, places.inner, 0});
      WF_UNROLL
      for (int j = 1; j < kFloat4Size; ++j) runs[j - 1] = runs[j];
    }
  } else {
    finish_vectors<false>(runs, output, places);
  }
}

// No wave may still use the buffers. When it returns, none does.
template <PortableShape S>
WF_DEVICE void store_tile(const WaveSums<S>& sums, const GemmParams& p, const GemmTile& tile,
                          int shared) {
  constexpr int kBlocks = kPortableRows * kPassColumns / (kFloat4Size * kFloat4Size);
  constexpr int kThreads = S.threads();
  const Seat seat = take_seat<S>();
  const OutputTile output = output_of(p, matmul_of<true>(p, tile.batch), tile);
  const bool checks =
      p.schedule.always_check || tile.rows < kPortableRows || tile.columns < S.columns;
  WF_NO_UNROLL
  for (int first = 0; first < tile.columns; first += kPassColumns) {
    stage_sums<S>(sums, seat, first, shared);
    isa::barrier();
    WF_NO_UNROLL
    for (int block = seat.thread; block < kBlocks; block += kThreads)
      finish_block<S.fragment.target, S.variant.checked>(output, checks, block, first, shared);
    isa::barrier();
  }
}

}  // namespace wavefit::portable
