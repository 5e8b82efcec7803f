// One operand's pipeline: from global memory, through stages of shared memory, into registers.
#pragma once

#include "ops/matmul/portable/device/dense_loader.h"
#include "ops/matmul/portable/device/four_bit_loader.h"

namespace wavefit::portable {

// In place of a K step, asks for the whole K block.
inline constexpr int kAllKSteps = -1;

// Async copies are spread over the K steps from `FirstCopyStep` on.
template <class Loader, OperandTile O, int FirstCopyStep>
class Pipeline {
 public:
  // The async copies that a thread issues for one K block.
  static constexpr int kCopies = O.path == LoadPath::kAsync ? Loader::kVectors : 0;

  template <class Tables>
  WF_DEVICE static Region<O> region_of(const OperandView& view, const Tables& tables) {
    return {view, Loader::is_aligned(view, tables)};
  }

  template <class Tables>
  WF_DEVICE Pipeline(const OperandView& view, const ThreadCoords& thread, const Tables& tables,
                     int base)
      : loader_(view, region_of(view, tables), thread, tables), base_(base) {
    constexpr OperandTile kTile = O;
    first_read_ =
        kTile.offset(kTile.first_read(O.is_b ? thread.wave_n : thread.wave_m, thread.lane));
  }

  template <bool Checked>
  WF_DEVICE void load(int k_step, int k_block) {
    WF_UNROLL
    for (int vector = 0; vector < Loader::kVectors; ++vector) {
      if (in_k_step(vector, k_step))
        loader_.template load<Checked>(vector, base_ + write_, k_block);
    }
  }

  // Stores the K block before the one being loaded.
  WF_DEVICE void store(int k_step) {
    WF_UNROLL
    for (int vector = 0; vector < Loader::kVectors; ++vector) {
      if (in_k_step(vector, k_step)) loader_.store(vector, base_ + write_);
    }
  }

  template <int Count>
  WF_DEVICE void read(Fragments<O>& fragments, int k_step) const {
    if constexpr (Count > 0) fragments.template read<Count>(base_ + read_, first_read_, k_step);
  }

  WF_DEVICE void advance_write() {
    loader_.advance();
    write_ = next_stage(write_);
  }
  WF_DEVICE void advance_read() { read_ = next_stage(read_); }

  // Gathers what the loads left out of the K block that is read next.
  WF_DEVICE void gather_residue(const OperandView& view, const Region<O>& region, int k_block,
                                int thread) const {
    const LoadMask mask = region.mask_from({0, 0});
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    // Residues at the ends of rows go to different threads, so that their latencies overlap. With
    // padding, only pairs of vectors from different rows fill the banks.
    constexpr int kWidth = kLayout.padding > 0 ? 2 : 1;
    const bool down_rows = !O.mn_major && mask.k_count > 0;
    WF_NO_UNROLL
    for (int i = thread; i < kLayout.slots(); i += O.threads) {
      const MatrixCoords coords =
          kTile.coords_of(down_rows ? kLayout.coords_down_rows(i, kWidth) : kLayout.slot_coords(i));
      const int k = k_block * O.block_k + coords.k;
      const bool needed =
          coords.row < view.rows && k < view.k.end && (!O.mn_major || k >= view.k.begin);
      if (!needed || mask.contains(k_block * O.block_k, coords)) continue;
      const int begin = O.mn_major ? 0 : max(view.k.begin - k, 0);
      const int end = O.mn_major ? view.rows - coords.row : view.k.end - k;
      isa::store_shared(base_ + read_ + kTile.offset(coords),
                        loader_.gather(view, {coords.row, k}, begin, end));
    }
  }

 private:
  static constexpr int kStageBytes = O.layout().bytes();
  static constexpr int kLastStage = O.bytes() - kStageBytes;

  // Loads into registers are not spread, since a wait for one may wait for those just after it.
  WF_DEVICE static bool in_k_step(int vector, int k_step) {
    constexpr int kKSteps = O.path == LoadPath::kAsync || O.path == LoadPath::kDequant
                                ? O.k_steps() - FirstCopyStep
                                : 1;
    return k_step == kAllKSteps || FirstCopyStep + vector * kKSteps / Loader::kVectors == k_step;
  }

  WF_DEVICE static int next_stage(int stage) {
    return stage == kLastStage ? 0 : stage + kStageBytes;
  }

  Loader loader_;
  int base_;
  int first_read_;
  int read_ = 0;
  int write_ = O.path == LoadPath::kAsync ? 0 : kLastStage;  // stores are a K block behind
};

}  // namespace wavefit::portable
