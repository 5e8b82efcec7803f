// Stages a tile's accumulators in shared memory, so that stores are coalesced in either layout.
#pragma once

#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/portable/device/direct_store.h"

namespace wavefit::portable {

// Writes the wave's fragments that lie in the pass that starts at column `first`.
template <PortableShape S>
WF_DEVICE void stage_accumulators(const WaveAccumulators<S>& acc, const ThreadCoords& thread,
                                  int first, int shared) {
  using Acc = FragmentAccumulators<S.fragment>;
  constexpr OperandTile kTileA = S.mma_a();
  constexpr OperandTile kTileB = S.mma_b();
  constexpr SharedTile kLayout = epilogue_layout(S.fragment.target, S.tile_m());
  // Fragments whose columns alternate are written together.
  constexpr int kTogether = kTileB.read_path() == ReadPath::kPermuting ? kTileB.fragments() : 1;
  constexpr int kWidth = kTogether * Acc::kAdjacent;
  const auto offset = [&](int row, unsigned column) {
    return kLayout.offset(row, 4 * (column % kEpilogueTileN));
  };
  const int own = offset(kTileA.row_of(thread.wave_m, 0, Acc::row_of(thread.lane, 0)),
                         kTileB.row_of(thread.wave_n, 0, Acc::column_of(thread.lane, 0)));
  WF_UNROLL
  for (int column = 0; column < kTileB.fragments(); column += kTogether) {
    if ((kTileB.row_of(thread.wave_n, column, 0) & -kEpilogueTileN) != first) continue;
    WF_UNROLL
    for (int row = 0; row < kTileA.fragments(); ++row) {
      WF_UNROLL
      for (int i = 0; i < Acc::kCount; i += Acc::kAdjacent) {
        Vector<float, kWidth> values;
        WF_UNROLL
        for (int j = 0; j < kWidth; ++j)
          values[j] = acc.at[row][column + j / Acc::kAdjacent][i + j % Acc::kAdjacent];
        const int distance = offset(kTileA.row_of(0, row, Acc::row_of(0, i)),
                                    kTileB.row_of(0, column, Acc::column_of(0, i)));
        isa::store_shared(shared + kLayout.combine(own, distance), values);
      }
    }
  }
}

// Finishes 4 x 4 block `index` of a pass. Each 16 threads take blocks that are adjacent in the
// output, and the next 16 are eight blocks further, which avoids bank conflicts.
template <PortableShape S>
WF_DEVICE void finish_block(const OutputTile& output, bool checks, unsigned index, int first,
                            int shared) {
  constexpr SharedTile kLayout = epilogue_layout(S.fragment.target, S.tile_m());
  const int inner = index % 16 * kFloat4Size;
  const int outer = exchange_bits(index / 16 % 16, 0, 3) * kFloat4Size;
  const int row = index / 256 * 64 + (output.row_major ? outer : inner);
  const int column = output.row_major ? inner : outer;
  const epilogue::VectorCoords coords = {output.row_major ? row : first + column,
                                         output.row_major ? first + column : row, 1};
  if (coords.outer >= output.outer || coords.inner >= output.inner) return;
  Float4 rows[kFloat4Size];
  WF_UNROLL
  for (int i = 0; i < kFloat4Size; ++i) {
    rows[i] = isa::load_shared<Float4>(
        shared + kLayout.combine(kLayout.offset(row, 4 * column), kLayout.offset(i, 0)));
  }
  Float4 vectors[kFloat4Size];
  WF_UNROLL
  for (int i = 0; i < kFloat4Size * kFloat4Size; ++i) {
    const float straight = rows[i / kFloat4Size][i % kFloat4Size];
    const float transposed = rows[i % kFloat4Size][i / kFloat4Size];
    vectors[i / kFloat4Size][i % kFloat4Size] = output.row_major ? straight : transposed;
  }
  if (S.variant.checked && checks) {
    // One vector at a time, so that the checks need few registers.
    WF_NO_UNROLL
    for (int i = 0; i < kFloat4Size; ++i) {
      Float4 vector[1] = {vectors[0]};
      finish_vectors<true>(vector, output, {coords.outer + i, coords.inner, 0});
      WF_UNROLL
      for (int j = 1; j < kFloat4Size; ++j) vectors[j - 1] = vectors[j];
    }
  } else {
    finish_vectors<false>(vectors, output, coords);
  }
}

// No wave may still be using the stages. On return, none is.
template <class T, PortableShape S>
WF_DEVICE void store_tile(const WaveAccumulators<S>& acc, const GemmParams& p, const GemmTile& tile,
                          int shared) {
  constexpr int kTileM = S.tile_m();
  constexpr int kBlocks = kTileM * kEpilogueTileN / (kFloat4Size * kFloat4Size);
  constexpr int kThreads = S.threads();
  const ThreadCoords thread = thread_coords<S>();
  const OutputTile output = output_of(p, matmul_of<true>(p, tile.batch), tile);
  const bool checks = p.schedule.always_check || tile.rows < kTileM || tile.columns < S.tile_n;
  if constexpr (S.fragment.target.has_mma() && S.variant.size != TileSize::kNarrow) {
    if (DirectStore<T, S>::suits(output)) {
      DirectStore<T, S>::run(acc, output, thread, checks);
      return isa::barrier();  // every warp has read the saved tile
    }
  }
  WF_NO_UNROLL
  for (int first = 0; first < tile.columns; first += kEpilogueTileN) {
    stage_accumulators<S>(acc, thread, first, shared);
    isa::barrier();
    WF_NO_UNROLL
    for (int block = thread.index; block < kBlocks; block += kThreads)
      finish_block<S>(output, checks, block, first, shared);
    isa::barrier();
  }
}

}  // namespace wavefit::portable
