// The main loop for a loader that decodes quickly. Choosing the width at every wgmma, as kernel.h
// does, would take longer than the decoding, so each width has a loop of its own.
#pragma once

#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

template <class T, int MaxWidth, class LoaderA>
class FixedWidthLoop {
  static constexpr int kStep = MaxWidth == HopperTile::kWide ? 32 : HopperTile::kWidthStep;

 public:
  using Accumulators = isa::WideAccumulators<MaxWidth>;

  WF_DEVICE FixedWidthLoop(LoaderA& loader, const SmemDesc<false>& b_desc, Pipeline& mma_a,
                           Pipeline& mma_b, HeldStages& held)
      : loader_(loader), b_desc_(b_desc), mma_a_(mma_a), mma_b_(mma_b), held_(held) {}

  // Fills `acc` unless K is 0, and stores what `epilogue` has pending. The widest loop does both at
  // once. A width with no loop takes the next one up, and the extra columns are never stored.
  template <int Width = kStep, class Epilogue>
  WF_DEVICE void add(Accumulators& acc, int columns, int k_blocks, Epilogue& epilogue) {
    if constexpr (Width == kStep && MaxWidth == HopperTile::kWide) {
      WF_NO_UNROLL
      while (epilogue.pending() && (columns <= MaxWidth - kStep || k_blocks < kMinOverlap))
        epilogue.store_next_chunk();
    }
    if constexpr (Width < MaxWidth) {
      if (columns > Width) return add<Width + kStep>(acc, columns, k_blocks, epilogue);
    }
    if (k_blocks == 0) return;
    int left = k_blocks;
    WF_NO_UNROLL
    do {
      add_stage<Width>(acc, left == k_blocks, left);
      if constexpr (Width == HopperTile::kWide) {
        if (epilogue.pending()) epilogue.store_next_chunk();
      }
    } while ((left -= LoaderA::kStageKBlocks) > 0);
  }

 private:
  static constexpr int kMinOverlap = MaxWidth / 64 * LoaderA::kStageKBlocks;  // a stage a chunk

  // The second half of a K block is decoded while the first is multiplied. Other warpgroups fill
  // the wait at its end, without which ptxas would give each K block registers of its own.
  template <int Width>
  WF_DEVICE void add_stage(Accumulators& acc, bool is_first, int k_blocks) {
    mma_a_.wait_until_full();
    WF_UNROLL
    for (int k_block = 0; k_block < LoaderA::kStageKBlocks; ++k_block) {
      if (k_block > 0 && k_block >= k_blocks) break;
      mma_b_.wait_until_full();
      WF_UNROLL
      for (int half = 0; half < 2; ++half) {
        Words<4> a[2];
        isa::SharedOperand<false> b[2];
        loader_.read(a, mma_a_.stage(), k_block, 2 * half);
        b_desc_.read(b, mma_b_.stage(), 2 * half);
        isa::wgmma_fixed<T, Width>(acc, a, b, half > 0 || k_block > 0 || !is_first);
      }
      held_.mma_b = mma_b_.empty();
      mma_b_.advance();
      isa::wgmma_wait(acc);
      held_.release(false);
    }
    if (held_.lane == 0) isa::arrive(mma_a_.empty());
    mma_a_.advance();
  }

  LoaderA& loader_;
  const SmemDesc<false>& b_desc_;
  Pipeline& mma_a_;
  Pipeline& mma_b_;
  HeldStages& held_;
};

}  // namespace wavefit
