// The small Hopper kernel's tiles, clusters and shared-memory map.
#pragma once

#include "arch/tensor_map.h"
#include "core/arithmetic.h"
#include "core/floats.h"
#include "ops/matmul/hopper/addend_map.h"

namespace wavefit {

// A tile has 64 rows of mma_a for each consumer warpgroup, and a width that is a multiple of 16.
struct SmallTile {
  static constexpr int kWarpgroupRows = 64;
  static constexpr int kWidthStep = 16;
  static constexpr int kMaxStages = 32;
  static constexpr int kKStepBytes = 32;  // of one wgmma

  // Two more warps load the operands.
  WF_HOST_DEVICE static constexpr int threads(int warpgroups) { return 128 * warpgroups + 64; }
};

// What tells one compiled kernel from another.
struct SmallVariant {
  ElementType mma_a;
  ElementType mma_b;
  int max_width;
  bool a_mn_major = false;
  bool b_mn_major = false;
  bool promotes = false;

  bool operator==(const SmallVariant&) const = default;

  // Registers set these.
  [[nodiscard]] WF_HOST_DEVICE constexpr int accumulators() const {
    return promotes ? max_width : max_width / 2;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int resident_warps() const {
    return accumulators() <= 32 ? 32 : 28 - accumulators() / 8;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int max_warpgroups() const {
    return promotes || max_width == 64 ? 2 : resident_warps() / 4 - 1;
  }
};

// How an operand is loaded. The host works all this out, since the kernel's start is most of a
// small product's time.
struct SmallOperand {
  // One K block.
  int row_bytes;  // of a box, which is also the span of its swizzle
  int box_rows;
  int boxes;  // side by side along M or N, if that axis is contiguous
  int bytes;  // that arrive

  int tile_rows = 0;
  int offset = 0;      // of its part of the first stage
  int batch_step = 0;  // in its tensor map
  bool in_cells = false;
  bool read_once = false;  // so L2 should keep the other operand instead

  // The workgroups of the cluster that have the same tile.
  int sharers = 1;
  int sharer_ranks = 1;  // a bit for each, from the first's on

  [[nodiscard]] WF_HOST_DEVICE constexpr int box_bytes() const { return row_bytes * box_rows; }
  [[nodiscard]] constexpr int room() const { return round_up(bytes, kBoxAlignment); }
};

struct SmallShape {
  int warpgroups;
  int block_k;  // shorter than usual if all of K is, since TMA is slow to pad
  int k_steps;  // in a K block
  int k_blocks;
  int stages;
  int stage_bytes;
  int staging;   // its offset. It is over the stages, unless it must first hold the old output
  int per_unit;  // workgroups that a compute unit has room for
  SmallOperand mma_a;
  SmallOperand mma_b;

  // Offsets in shared memory.
  static constexpr int kFullBarriers = 0;
  static constexpr int kEmptyBarriers = 8 * SmallTile::kMaxStages;
  static constexpr int kOutputTile = 2 * kEmptyBarriers;
  static constexpr int kAddends = kBoxAlignment;
  static constexpr int kStages = kAddends + AddendMap::kBytes;

  // A staged row of the output has one spare vector, against bank conflicts.
  WF_HOST_DEVICE static constexpr int staged_pitch(int elements) { return 2 * elements + 16; }

  [[nodiscard]] constexpr int cluster_m() const { return mma_b.sharers; }
  [[nodiscard]] constexpr int cluster_n() const { return mma_a.sharers; }
  [[nodiscard]] constexpr int cluster() const { return cluster_m() * cluster_n(); }
};

}  // namespace wavefit
