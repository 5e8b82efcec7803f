// The shape of the Hopper main loop, and its map of shared memory.
#pragma once

#include "core/arithmetic.h"
#include "core/tensor_map.h"
#include "layout/gemm4_tiles.h"

namespace wavefit {

// A workgroup's tile is kRows of the left operand by a width of the right one. The width is chosen
// at run time, tile by tile.
struct HopperTile {
  static constexpr int kRows = 128;
  static constexpr int kWide = 256;
  static constexpr int kNarrow =
      64;  // a kernel for no more has room for two workgroups on a compute unit
  static constexpr int kWidthStep = 16;
  static constexpr int kDepth = kBoxRowBytes / 2;  // of one step of 16-bit elements
  static constexpr int kConsumerWarps = kRows / 16;
  static constexpr int kThreads = 32 * (kConsumerWarps + 4);

  // Where lines are contiguous, a box has this many of them.
  static constexpr int kBoxLines = kBoxRowBytes / 2;
};

// How the left operand reaches the tensor cores.
enum class LeftSource : uint8_t { kBoxes, kRealigned, kFourBit };

// A slot of unaligned rows holds one more vector of each than it needs.
struct RealignedSlot {
  static constexpr int kBytes = HopperTile::kRows * (kBoxRowBytes + 16);
};

// A slot of a 4-bit weight is its packed bytes for several steps, then a scale for each chunk.
struct FourBitSlot {
  static constexpr int kSteps = 4;
  static constexpr int kPackedBytes = HopperTile::kRows * kSteps * HopperTile::kDepth / 2;
  static constexpr int kBytes = kPackedBytes + kPackedBytes / 4;
};

// Slots that a producer fills and the consumers empty, in turn.
struct RingShape {
  static constexpr int kMostSlots = 32;
  static constexpr int kFitted = 0;  // each width of tile has a map of its own, with boxes to suit

  int slots;
  int slot_bytes;
  int box_lines;           // or kFitted
  bool read_once = false;  // so L2 should keep other things instead

  [[nodiscard]] WF_HOST_DEVICE constexpr int bytes() const { return slots * slot_bytes; }
};

struct HopperShape {
  LeftSource source;
  int cluster;  // workgroups side by side along the rows, which share the right operand's copies
  bool narrow;
  bool has_block_scales;
  int step_shift;  // log2 of a step's depth
  RingShape left;
  RingShape right;
  bool balances;     // groups' tiles are dealt by their cost, and not in turn
  bool streams_out;  // the output would only push the operands out of L2

  static constexpr int kMostBalanced = 160;  // workers
  static constexpr int kQueueSlots = 8;
  static constexpr int kQueueSlotBytes = 192;
  static constexpr int kBlockScaleBytes = 4 * HopperTile::kWide;
  static constexpr int kStagingBytes = 2048;  // for each consumer warp

  // Offsets. Nothing else may ever use a barrier's bytes: see WgmmaSharedMap.
  static constexpr int kLeftBarriers = 0;
  static constexpr int kRightBarriers = 16 * RingShape::kMostSlots;
  static constexpr int kQueueBarriers = 2 * kRightBarriers;
  static constexpr int kQueue = kQueueBarriers + 16 * kQueueSlots;
  static constexpr int kLeftRing = 3 * kBoxAlignment;
  static_assert(kQueue + kQueueSlots * kQueueSlotBytes <= kLeftRing);

  // In a slot of the left operand, which they end.
  [[nodiscard]] WF_HOST_DEVICE constexpr int block_scales() const {
    return left.slot_bytes - kBlockScaleBytes;
  }

  // Tensor cores read past a short slot, so the rings are not last.
  [[nodiscard]] WF_HOST_DEVICE constexpr int right_ring() const { return kLeftRing + left.bytes(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int staging() const {
    return right_ring() + right.bytes();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int tables() const {
    return staging() + HopperTile::kConsumerWarps * kStagingBytes;
  }
  [[nodiscard]] constexpr int bytes() const {
    return source == LeftSource::kFourBit ? tables() + DecodeTables::kBytes : tables();
  }
};

}  // namespace wavefit
