// The shape of the Hopper main loop, and its map of shared memory.
#pragma once

#include "arch/tensor_map.h"
#include "core/arithmetic.h"
#include "core/floats.h"
#include "ops/common/tiles.h"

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
enum class LeftSource : uint8_t { kBoxes, kRealigned, kFourBit, kShifted };

// What tells one compiled kernel from another.
struct HopperVariant {
  ElementType mma_a;
  ElementType mma_b;
  LeftSource source;
  bool narrow;
  bool a_mn_major = false;
  bool b_mn_major = false;
  bool promotes = false;

  bool operator==(const HopperVariant&) const = default;
};

// The product of a step's two block scales varies with the activations' lines. These are the tile's
// columns or its rows. In the second case each half of a tile lies in one block of the weight, or
// may straddle two.
enum class BlockScales : uint8_t { kNone, kByColumn, kByRow, kStraddling };

// The widths for which a promoting kernel has a loop.
struct PromotedLoops {
  BlockScales scales;
  bool narrow;
  bool integers;

  // A straddling tile that is any wider has no registers for all its products of scales.
  [[nodiscard]] WF_HOST_DEVICE constexpr int widest() const {
    if (narrow) return HopperTile::kNarrow;
    if (scales != BlockScales::kStraddling) return HopperTile::kWide;
    return integers ? 192 : 224;
  }

  // A width with no loop takes the next one up, whose further sums are never stored.
  [[nodiscard]] WF_HOST_DEVICE constexpr int width_for(int columns) const {
    // In the order of BlockScales.
    constexpr int kWide[][7] = {
        {64, 96, 112, 128, 160, 192, 224}, {64, 128, 192}, {64, 128}, {112, 160, 192}};
    constexpr int kNarrow[][7] = {{16, 32, 48}, {16, 32}, {32}, {}};
    for (const int width : (narrow ? kNarrow : kWide)[static_cast<int>(scales)]) {
      if (width >= columns) return width;
    }
    return widest();
  }
};

// A step's scales that vary by row: a float for each row, with a consumer lane's two side by side,
// and then one for each 16 columns.
struct RowScaleSlot {
  WF_HOST_DEVICE static constexpr int row(unsigned row) {
    return static_cast<int>(row / 16 * 64 + row % 8 * 8 + row / 8 % 2 * 4);
  }
  WF_HOST_DEVICE static constexpr int row_of_thread(unsigned thread) {
    return static_cast<int>(thread / 4 * 8);
  }
  WF_HOST_DEVICE static constexpr int column(unsigned column) {
    return static_cast<int>(4 * (HopperTile::kRows + column / HopperTile::kWidthStep));
  }
};

// With the join in this one kind of kernel, ptxas would wait for each wgmma before the next.
WF_HOST_DEVICE constexpr bool has_cluster_join(bool narrow, bool left_in_registers,
                                               bool b_mn_major) {
  return !(narrow && left_in_registers && b_mn_major);
}

// Stored rows of 16-bit elements that lie this many apart start at the same place in a sector.
inline constexpr int kPhases = 16;

// A slot of unaligned stored rows has a box for each phase. They run along the depth, or along the
// lines.
struct RealignedSlot {
  bool mn_major;
  bool narrow;

  // Short boxes keep the copy engine waiting, but few kernels have room for longer ones.
  [[nodiscard]] WF_HOST_DEVICE constexpr int steps() const { return mn_major || narrow ? 1 : 2; }

  // The elements by which a box starts early. Boxes all start in the same bank.
  [[nodiscard]] WF_HOST_DEVICE constexpr int head_start(int phase) const {
    return mn_major ? phase % 8 / 2 * kPhases : 0;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int box_rows() const {
    return (mn_major ? HopperTile::kDepth : HopperTile::kRows) / kPhases;
  }
  // A row is whole sectors, which the copy engine moves fastest, and so one more than it needs.
  [[nodiscard]] WF_HOST_DEVICE constexpr int pitch() const {
    const int length = mn_major ? HopperTile::kRows : steps() * HopperTile::kDepth;
    return 2 * (head_start(kPhases - 1) + length + kPhases);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int box_bytes() const { return box_rows() * pitch(); }
};

// A slot of a 4-bit weight is its packed bytes for several steps, then a scale for each chunk.
struct FourBitSlot {
  static constexpr int kSteps = 4;
  static constexpr int kPackedBytes = HopperTile::kRows * kSteps * HopperTile::kDepth / 2;
  static constexpr int kBytes = kPackedBytes + kPackedBytes / 4;
};

// The same for stored rows that start at any nibble, and so touch one more chunk. They run along
// the depth, or along the lines.
template <bool MnMajor>
struct ShiftedSlot {
  static constexpr int kDepth = FourBitSlot::kSteps * HopperTile::kDepth;
  static constexpr int kRows = MnMajor ? kDepth : HopperTile::kRows;
  static constexpr int kChunks = (MnMajor ? HopperTile::kRows : kDepth) / kChunkElements;
  static constexpr int kPitch = (kChunks + 1) * kChunkBytes;
  static constexpr int kScalePitch = 4 * kRows + 16;
  static constexpr int kScales = kRows * kPitch;
  static constexpr int kBytes = round_up(kScales + (kChunks + 1) * kScalePitch, kBoxAlignment);

  // From kScales. The scales that one lane needs for 32 of the depth lie together.
  WF_HOST_DEVICE static constexpr int scale(unsigned row, int chunk) {
    constexpr unsigned kOctets = MnMajor ? 4 : 2;
    const unsigned place =
        row / (8 * kOctets) * 8 * kOctets + row % 8 * kOctets + row / 8 % kOctets;
    return chunk * kScalePitch + 4 * static_cast<int>(place);
  }
};

// Such a slot's nibbles are counted in 32 bits.
inline constexpr int kMostShiftedRow = 1 << 23;

// A warp stages its rounded sums as the output has them. This keeps both ways round free of
// conflicts, and repeats every 1024 bytes.
WF_HOST_DEVICE constexpr int staged_chunk_offset(int offset) {
  return offset ^ (offset >> 3 & 0x70);
}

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
  BlockScales block_scales;
  int step_shift;  // log2 of a step's depth
  RingShape mma_a;
  RingShape mma_b;
  bool balances;        // groups' tiles are dealt by their cost, and not in turn
  bool streams_out;     // the output would only push the operands out of L2
  bool joins = false;   // a tile's parts are the workgroups of one cluster, which adds them itself
  int early_steps = 0;  // of the left operand, fetched into L2 while the kernel before still runs

  static constexpr int kMostBalanced = 160;  // workers
  static constexpr int kMostJoined = 8;      // the largest cluster that every card takes
  static constexpr int kQueueSlots = 8;
  static constexpr int kQueueSlotBytes = 192;
  static constexpr int kBlockScaleBytes = 4 * HopperTile::kWide;
  static constexpr int kStagingBytes = 2048;  // for each consumer warp

  // Offsets. Nothing else may ever use a barrier's bytes: see WgmmaSharedMap.
  static constexpr int kLeftBarriers = 0;
  static constexpr int kRightBarriers = 16 * RingShape::kMostSlots;
  static constexpr int kQueueBarriers = 2 * kRightBarriers;
  static constexpr int kQueue = kQueueBarriers + 16 * kQueueSlots;
  static constexpr int kJoinBarriers = kQueue + kQueueSlots * kQueueSlotBytes;
  static constexpr int kLeftRing = 3 * kBoxAlignment;
  static_assert(kJoinBarriers + 8 * HopperTile::kConsumerWarps <= kLeftRing);

  // In a slot of the left operand, which they end.
  [[nodiscard]] WF_HOST_DEVICE constexpr int scales_in_slot() const {
    return mma_a.slot_bytes - kBlockScaleBytes;
  }

  // What one warp sends when a cluster joins a tile.
  WF_HOST_DEVICE static constexpr int joined_part_bytes(int columns) {
    return 4 * 16 * round_up<unsigned>(columns, HopperTile::kWidthStep);
  }

  // Tensor cores read past a short slot, so the rings are not last.
  [[nodiscard]] WF_HOST_DEVICE constexpr int right_ring() const {
    return kLeftRing + mma_a.bytes();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int staging() const {
    return right_ring() + mma_b.bytes();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int tables() const {
    return staging() + HopperTile::kConsumerWarps * kStagingBytes;
  }
  [[nodiscard]] constexpr bool decodes() const { return source >= LeftSource::kFourBit; }
  [[nodiscard]] constexpr int bytes() const {
    return decodes() ? tables() + PairTables::kBytes : tables();
  }
};

}  // namespace wavefit
