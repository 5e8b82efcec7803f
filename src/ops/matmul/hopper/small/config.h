// The small Hopper kernel's tiles, clusters and shared-memory map.
#pragma once

#include "arch/tensor_map.h"
#include "core/arithmetic.h"
#include "core/floats.h"
#include "ops/matmul/hopper/addend_map.h"

namespace wavefit {

// A tile has up to 64 rows of mma_a for each consumer warpgroup, and a width that is a multiple of
// 16.
struct SmallTile {
  static constexpr int kWarpgroupRows = 64;
  static constexpr int kWidthStep = 16;
  static constexpr int kMaxStages = 32;
  static constexpr int kKStepBytes = 32;  // of one wgmma
  static constexpr int kProducerWarps = 2;
};

// What tells one compiled kernel from another.
struct SmallVariant {
  ElementType mma_a;
  ElementType mma_b;
  int max_width;
  bool a_mn_major = false;
  bool b_mn_major = false;
  bool promotes = false;
  bool decodes = false;  // mma_a is a quantised weight

  bool operator==(const SmallVariant&) const = default;

  // Registers set these.
  [[nodiscard]] WF_HOST_DEVICE constexpr int accumulators() const {
    return promotes ? max_width : max_width / 2;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int resident_warps() const {
    return accumulators() <= 32 ? 32 : max(28 - accumulators() / 8, 16);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int max_warpgroups() const {
    return decodes || accumulators() == 32 || (promotes && max_width == 64)
               ? 2
               : resident_warps() / 4 - 1;
  }

  // Whether registers hold two K blocks' accumulators beside the promoted ones.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool promotes_in_pairs(int width) const {
    return promotes && max_width == 128 && width <= 64;
  }

  // Whether the other warps give registers to the consumers, for which they fill whole warpgroups.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool moves_registers() const {
    return accumulators() == 128;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int warps(int warpgroups) const {
    if (decodes) return resident_warps();
    return 4 * warpgroups + (moves_registers() ? 4 : SmallTile::kProducerWarps);
  }
};

// The chained kernel has a warp for each 16 rows of a stage, and a named barrier for each warp.
struct ChainedTile {
  static constexpr int kKBlocks = 4;
  static constexpr int kStageK = kKBlocks * kBoxRowBytes / 2;
  static constexpr int kMaxWarps = 14;
  static constexpr int kScratchBytes = 2048;  // for each 16 rows
};

struct ChainedVariant {
  FloatType type;
  int tokens;

  bool operator==(const ChainedVariant&) const = default;
};

// How an operand lies in a stage. The host works all this out, since the kernel's start is most of
// a small product's time.
struct SmallOperand {
  int row_bytes;  // of a box, which is also the span of its swizzle
  int box_rows;
  int boxes;  // side by side along the contiguous axis
  int box_pitch;
  int bytes;  // that TMA brings

  int tile_rows = 0;
  int offset = 0;      // of its part of the first stage
  int batch_step = 0;  // in its tensor map
  bool in_cells = false;
  bool read_once = false;  // so L2 should keep the other operand instead

  // The workgroups of the cluster that have the same tile.
  int sharers = 1;
  int sharer_ranks = 1;  // a bit for each, from the first's on

  [[nodiscard]] constexpr int room() const { return round_up(boxes * box_pitch, kBoxAlignment); }
};

// A quantised weight's codes have a pipeline of their own, which is deeper since they are smaller.
// A decoder thread takes one row of one of mma_a's boxes, and teams of them take stages in turn.
// In the chained kernel the codes share their stages with the tokens.
struct CodeStages {
  static constexpr int kMaxStages = 16;

  int team_warps;
  int teams;
  int stages;
  int offset;
  int stage_bytes;
  int code_bytes;    // in a stage. A packed weight's records follow them
  int record_bytes;  // of one strip
  int bytes;         // that TMA brings
  int tables;        // their offset
  int prefetched;    // stages that the chained kernel asks L2 for under PDL

  [[nodiscard]] WF_HOST_DEVICE constexpr int warps() const { return teams * team_warps; }
};

struct SmallShape {
  int warpgroups;
  int block_k;  // shorter than usual if all of K is, since TMA is slow to pad
  int k_steps;  // in a K block
  int k_blocks;
  int stage_k_blocks;  // more than one where a K block is quicker than its barriers
  int tile_stages;     // that a tile's K fills
  int stages;
  int stage_bytes;
  int staging;   // its offset. It is over the stages, unless it is to be used beside them
  int per_unit;  // workgroups that a compute unit has room for

  // The consumers store so many rows at once. A thread's is its index times the reciprocal of a
  // row's vectors, which has 16 bits after the point.
  int stored_rows;
  int row_reciprocal;

  // A workgroup computes so many tiles, and those before `longer` along the grid's x one more.
  int tiles = 1;
  int longer = 0;

  bool is_chained = false;
  SmallOperand mma_a;
  SmallOperand mma_b;
  CodeStages codes;

  // Offsets in shared memory.
  static constexpr int kFullBarriers = 0;
  static constexpr int kEmptyBarriers = 8 * SmallTile::kMaxStages;
  static constexpr int kOutputTile = 2 * kEmptyBarriers;
  static constexpr int kCodeBarriers = kBoxAlignment - 16 * CodeStages::kMaxStages;
  static constexpr int kGain = kCodeBarriers - 4;  // undoes the factor that decoding applied
  static constexpr int kMaxima = kGain - 4 * ChainedTile::kMaxWarps;
  static constexpr int kAddends = kBoxAlignment;
  static constexpr int kStages = kAddends + AddendMap::kBytes;

  // A staged row of the output has one spare vector, against bank conflicts.
  WF_HOST_DEVICE static constexpr int staged_pitch(int elements) { return 2 * elements + 16; }

  [[nodiscard]] WF_HOST_DEVICE constexpr int stage_k() const { return stage_k_blocks * block_k; }
  [[nodiscard]] WF_HOST_DEVICE constexpr bool stages_apart() const { return staging != kStages; }
  [[nodiscard]] constexpr bool is_persistent() const { return tiles > 1 || longer > 0; }
  [[nodiscard]] constexpr int cluster_m() const { return mma_b.sharers; }
  [[nodiscard]] constexpr int cluster_n() const { return mma_a.sharers; }
  [[nodiscard]] constexpr int cluster() const { return cluster_m() * cluster_n(); }
};

}  // namespace wavefit
