// What the host passes to Hopper's expert kernel for few tokens, and its shared-memory map.
#pragma once

#include "arch/tensor_map.h"
#include "ops/fused/moe/few_tokens_params.h"

namespace wavefit::moe {

// A tile is two boxes of an expert's rows: neighbours or, for gate and up in halves, the same rows
// of each. A warpgroup multiplies it, and each warp takes one strip of both boxes.
struct ExpertTile {
  static constexpr int kBoxStrips = 4;
  static constexpr int kBoxRows = kBoxStrips * packed::kStripRows;
  static constexpr int kBoxBytes = kBoxStrips * packed::kCellBytes;  // of one K block
  static constexpr int kWarpgroups = 4;                              // of consumers
  static constexpr int kConsumerWarps = kWarpgroups * kBoxStrips;
  static constexpr int kThreads = 32 * (kConsumerWarps + kWarpgroups);
  static constexpr int kStages = 12;  // of all together. More only make memory less efficient
  static constexpr int kMaxExperts = 4096;
  static constexpr int kMaxSlots = 2048;
};

// One K block. A tile's first stage also has its slots, in 16 bits each.
struct ExpertStage {
  static constexpr int kTokens = 2 * ExpertTile::kBoxBytes;

  int slots;
  int records;
  int record_box_bytes;
  int bytes;

  static constexpr ExpertStage of(int tokens, int strip_record_bytes) {
    constexpr int kTmaAlignment = 128;
    constexpr int kSwizzleRepeats = 512;
    const int records = kTokens + tokens * PackedStageMap::kTokenBytes;
    const int box = round_up(ExpertTile::kBoxStrips * strip_record_bytes, kTmaAlignment);
    const int slots = records + 2 * box;
    return {slots, records, box, round_up(slots + 2 * tokens, kSwizzleRepeats)};
  }
};

// The routing, in words. A group is as many of an expert's slots as a tile takes.
struct GroupMap {
  int start;
  int slots;
  int experts;

  [[nodiscard]] WF_HOST_DEVICE int expert(int slot) const { return start + 4 * slot; }
  // Its expert in the high half, and in the low one how many of that expert's slots come before it.
  [[nodiscard]] WF_HOST_DEVICE int group(int index) const { return expert(slots + index); }
  [[nodiscard]] WF_HOST_DEVICE int group_count() const { return group(slots); }
  [[nodiscard]] WF_HOST_DEVICE int slot_count(int expert) const {
    return group(slots + 1 + expert);
  }
  [[nodiscard]] WF_HOST_DEVICE int end() const { return slot_count(experts); }
};

// Shared memory has the barriers, any tables, each warpgroup's stages, and the routing.
struct HopperFewTokensParams : FewTokensParams {
  static constexpr int kBarrierBytes = 256;  // of a warpgroup
  static constexpr int kTables = ExpertTile::kWarpgroups * kBarrierBytes;

  static_assert(16 * ExpertTile::kStages <= kBarrierBytes && kTables % kBoxAlignment == 0);

  int row_tiles;   // of each expert
  int warpgroups;  // that work
  int stages;      // of each
  int first_stage;
  ExpertStage stage_map;
  TensorMap codes;
  TensorMap records;

  [[nodiscard]] WF_HOST_DEVICE bool has_halves() const {
    return is_gated() && !activation.interleaved;
  }
};

}  // namespace wavefit::moe
