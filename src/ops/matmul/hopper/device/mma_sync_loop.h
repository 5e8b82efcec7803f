// The main loop of a narrow tile whose mma_a comes through registers. With so few columns, mma.sync
// is quicker than wgmma, which synchronises four warps.
#pragma once

#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

template <class T, class LoaderA>
class MmaSyncLoop {
 public:
  using Accumulators = isa::WideAccumulators<HopperTile::kNarrow>;

  WF_DEVICE static void add(Accumulators& acc, int columns, LoaderA& loader, Pipeline& mma_a,
                            Pipeline& mma_b, HeldStages& held, int k_blocks) {
    const int row = held.lane % 8;
    const int own = isa::pinned(row * kBoxRowBytes + (held.lane / 8 ^ row) * 16);
    WF_NO_UNROLL
    for (int first_block = 0; first_block < k_blocks;
         first_block += LoaderA::kStageKBlocks, mma_a.advance()) {
      mma_a.wait_until_full();
      held.mma_a = mma_a.empty();
      WF_UNROLL
      for (int k_block = 0; k_block < LoaderA::kStageKBlocks; ++k_block) {
        if (first_block + k_block >= k_blocks) break;
        Half halves[2];
        WF_UNROLL
        for (int i = 0; i < 2; ++i) {
          if constexpr (kScalesAcc) {
            halves[i].scales = loader.read_unscaled(halves[i].frags, mma_a.stage(), k_block, i);
          } else {
            loader.read(halves[i].frags, mma_a.stage(), k_block, 2 * i);
          }
        }
        mma_b.wait_until_full();
        WF_UNROLL
        for (int column = 0; column < HopperTile::kNarrow; column += 8) {
          if (column > 0 && column >= columns) break;
          WF_UNROLL
          for (int i = 0; i < 2; ++i)
            add_half(acc.values + column / 2, halves[i],
                     mma_b.stage() + column * kBoxRowBytes + (own ^ 64 * i));
        }
        held.mma_b = mma_b.empty();
        isa::warp_barrier();
        held.release(k_block == LoaderA::kStageKBlocks - 1 ||
                     first_block + k_block == k_blocks - 1);
        mma_b.advance();
      }
    }
  }

 private:
  // Where a row's scale is constant along K, accumulators are cheaper to scale than weights.
  static constexpr bool kScalesAcc = requires { requires LoaderA::kHasRowScales; };

  struct Half {
    Words<4> frags[2];
    Vector<float, 2> scales;  // of the lane's two rows
  };

  // Multiplies eight columns. `address` is this lane's row for ldmatrix.
  WF_DEVICE static void add_half(float* acc, const Half& half, int address) {
    const Words<4> mma_b = isa::load_matrices(address);
    Vector<float, 4> four = {};
    if constexpr (!kScalesAcc) four = {{acc[0], acc[1], acc[2], acc[3]}};
    WF_UNROLL
    for (int i = 0; i < 2; ++i)
      isa::mma_16x8x16<T>(four, half.frags[i], mma_b[2 * i], mma_b[2 * i + 1]);
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      acc[i] = kScalesAcc ? isa::fma(four[i], half.scales[i / 2], acc[i]) : four[i];
  }
};

}  // namespace wavefit
