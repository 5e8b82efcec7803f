// The shared-memory map of the Hopper 4-bit GEMM.
#pragma once

#include "arch/tensor_map.h"
#include "ops/matmul/gemm4/config.h"

namespace wavefit {

inline constexpr int kWgmmaConsumerWarps = 16;
inline constexpr int kWgmmaThreads = 32 * (kWgmmaConsumerWarps + 4);
inline constexpr int kWgmmaRows = 64;  // of the weight, for each warpgroup
inline constexpr int kWgmmaBlockK = 2 * kBoxRowBytes;
inline constexpr int kWgmmaGroupK = kBoxRowBytes / 2;  // K of a scale group and an activation box
inline constexpr int kWgmmaGroups = kWgmmaBlockK / kWgmmaGroupK;
inline constexpr int kWgmmaMaxStages = 8;

// One thread reads each expert's offset, and one more takes the tokens after the last.
inline constexpr int kMaxExperts = kWgmmaThreads - 1;
inline constexpr int kMaxExpertTokens = 16;  // in a tile

// First come the barriers, then the tables, then each slice's pipeline. A stage has a TMA box of
// weights, a box of activations for each scale group, and the decoded scales.
class WgmmaSharedMap {
 public:
  // The accumulators must not overwrite the barriers. The hardware keeps a barrier's state
  // elsewhere too, and writes it back whenever another process preempts the kernel.
  static constexpr int kBarrierBytes = kBoxAlignment;
  static constexpr int kScratch = 4 * kWgmmaMaxStages * 16;  // after four slices' barriers

  // The scales of 16 rows: for each scale group and each r below 8, those of rows r and r + 8.
  static constexpr int kWarpScaleBytes = 16 * kWgmmaGroups * 4;

  WF_HOST_DEVICE constexpr WgmmaSharedMap(int tile_tokens, int tile_rows, int stages, int base = 0)
      : base_(base),
        stages_(stages),
        weight_bytes_(round_up(tile_rows, 16) * kBoxRowBytes),
        box_bytes_(tile_tokens * kBoxRowBytes),
        stage_bytes_(
            round_up(scales() + ceil_div(tile_rows, 16) * kWarpScaleBytes, kBoxAlignment)) {}

  [[nodiscard]] WF_HOST_DEVICE constexpr int full_barrier(int slice, int stage) const {
    return base_ + (slice * kWgmmaMaxStages + stage) * 16;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int empty_barrier(int slice, int stage) const {
    return full_barrier(slice, stage) + 8;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int stage(int slice, int stage) const {
    return base_ + kBarrierBytes + PairTables::kBytes + (slice * stages_ + stage) * stage_bytes_;
  }

  // Offsets in a stage, whose weights come first.
  [[nodiscard]] WF_HOST_DEVICE constexpr int activations(int group) const {
    return weight_bytes_ + group * box_bytes_;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int scales() const { return activations(kWgmmaGroups); }

  [[nodiscard]] constexpr int bytes(int slices) const { return stage(slices, 0) - base_; }

 private:
  int base_;
  int stages_;
  int weight_bytes_;
  int box_bytes_;
  int stage_bytes_;
};

}  // namespace wavefit
