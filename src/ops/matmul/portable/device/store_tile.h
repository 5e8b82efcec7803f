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
  constexpr OperandTile kLeft = S.left();
  constexpr OperandTile kRight = S.right();
  constexpr SharedTile kLayout = staged_sums(S.fragment.family);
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
template <Family F, bool MayCheck>
WF_DEVICE void finish_block(const TileTarget& target, bool checks, unsigned index, int first,
                            int shared) {
  constexpr SharedTile kLayout = staged_sums(F);
  const int along = index % 16 * kRunLength;
  const int beside = exchange_bits(index / 16 % 16, 0, 3) * kRunLength;
  const int row = index / 256 * 64 + (target.row_major ? beside : along);
  const int column = target.row_major ? along : beside;
  const epilogue::RunPlaces places = {target.row_major ? row : first + column,
                                      target.row_major ? first + column : row, 1};
  if (places.line >= target.lines || places.element >= target.length) return;
  Run rows[kRunLength];
  WF_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    rows[i] = isa::load_shared<Run>(
        shared + kLayout.combine(kLayout.offset(row, 4 * column), kLayout.offset(i, 0)));
  }
  Run runs[kRunLength];
  WF_UNROLL
  for (int i = 0; i < kRunLength * kRunLength; ++i) {
    const float straight = rows[i / kRunLength][i % kRunLength];
    const float turned = rows[i % kRunLength][i / kRunLength];
    runs[i / kRunLength][i % kRunLength] = target.row_major ? straight : turned;
  }
  if (MayCheck && checks) {
    // A run at a time keeps the checks' registers few.
    WF_NO_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      Run run[1] = {runs[0]};
      finish_runs<true>(run, target, {places.line + i, places.element, 0});
      WF_UNROLL
      for (int j = 1; j < kRunLength; ++j) runs[j - 1] = runs[j];
    }
  } else {
    finish_runs<false>(runs, target, places);
  }
}

// No wave may still use the buffers. When it returns, none does.
template <PortableShape S>
WF_DEVICE void store_tile(const WaveSums<S>& sums, const GemmParams& p, const GemmTile& tile,
                          int shared) {
  constexpr int kBlocks = kPortableRows * kPassColumns / (kRunLength * kRunLength);
  constexpr int kThreads = S.threads();
  const Seat seat = take_seat<S>();
  const TileTarget target = target_of(p, product_of<true>(p, tile.batch), tile);
  const bool checks =
      p.schedule.always_check || tile.rows < kPortableRows || tile.columns < S.columns;
  WF_NO_UNROLL
  for (int first = 0; first < tile.columns; first += kPassColumns) {
    stage_sums<S>(sums, seat, first, shared);
    isa::barrier();
    WF_NO_UNROLL
    for (int block = seat.thread; block < kBlocks; block += kThreads)
      finish_block<S.fragment.family, S.variant.checked>(target, checks, block, first, shared);
    isa::barrier();
  }
}

}  // namespace wavefit::portable
