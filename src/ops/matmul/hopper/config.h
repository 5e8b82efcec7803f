// The Hopper kernel's tile sizes, pipeline stages and shared-memory map.
#pragma once

#include "arch/tensor_map.h"
#include "core/arithmetic.h"
#include "core/floats.h"
#include "formats/packed.h"
#include "ops/common/activation.h"
#include "ops/common/tiles.h"
#include "ops/matmul/hopper/addend_map.h"

namespace wavefit {

// A tile is kBlockM rows of mma_a by `width` rows of mma_b, which are its columns. The width is
// chosen at run time, tile by tile.
struct HopperTile {
  static constexpr int kBlockM = 128;
  static constexpr int kWide = 256;
  static constexpr int kNarrow = 64;  // leaves room for two workgroups on a compute unit
  static constexpr int kWidthStep = 16;
  static constexpr int kBlockK = kBoxRowBytes / 2;  // in 16-bit elements
  static constexpr int kConsumerWarps = kBlockM / 16;
  static constexpr int kThreads = 32 * (kConsumerWarps + 4);

  // Rows in one TMA box of an MN-major operand.
  static constexpr int kMnBoxRows = kBoxRowBytes / 2;
};

// How mma_a reaches the tensor cores.
enum class LoaderKind : uint8_t { kTma, kRealigned, kFourBit, kShifted, kPacked };

// How the consumers turn a packed weight's codes into values.
struct PackedDecoding {
  PackedCode code;
  bool splits_scales;  // into two 16-bit parts, since one would round them
  bool subtracts;      // zero points; without, an integer's is folded into a multiply-add

  // `fits` is whether the scales are exact in `type`, and for bf16 whether there are no zeros.
  WF_HOST_DEVICE static constexpr PackedDecoding of(PackedCode code, ElementType type, bool fits) {
    return {code, !fits, is_integer(code) && (!fits || type == ElementType::kFp16)};
  }

  bool operator==(const PackedDecoding&) const = default;
};

// What tells one compiled kernel from another.
struct HopperVariant {
  ElementType mma_a;
  ElementType mma_b;
  LoaderKind loader;
  bool narrow;
  bool a_mn_major = false;
  bool b_mn_major = false;
  bool promotes = false;
  PackedDecoding packed = {};
  bool gated = false;

  bool operator==(const HopperVariant&) const = default;
};

// The activations' block scales vary along the tile's columns or its rows. In the second case each
// half of a tile lies in one block of the weight, or may straddle two. If each column has one scale
// for all of K, that waits for the epilogue, and a K block has one for the whole tile.
enum class BlockScales : uint8_t { kNone, kByColumn, kByRow, kStraddling, kByTile };

// Only DeepSeek's types have loops for the last.
WF_HOST_DEVICE constexpr bool has_tile_scales(ElementType mma_a, ElementType mma_b) {
  return mma_a == ElementType::kE4m3fn && mma_b == ElementType::kE4m3fn;
}

// The widths for which a promoting kernel has a loop.
struct PromotedLoops {
  BlockScales scales;
  bool narrow;
  bool integers;

  // A wider straddling tile has too few registers for its scales.
  [[nodiscard]] WF_HOST_DEVICE constexpr int widest() const {
    if (narrow) return HopperTile::kNarrow;
    if (scales != BlockScales::kStraddling) return HopperTile::kWide;
    return integers ? 192 : 224;
  }

  // A width with no loop takes the next one up. The extra columns are never stored.
  [[nodiscard]] WF_HOST_DEVICE constexpr int width_for(int columns) const {
    // In the order of BlockScales.
    constexpr int kWide[][7] = {{64, 96, 112, 128, 160, 192, 224},
                                {64, 128, 192},
                                {64, 128},
                                {112, 160, 192},
                                {64, 96, 128, 160, 192, 224}};
    constexpr int kNarrow[][7] = {{16, 32, 48}, {16, 32}, {32}, {}, {16, 32}};
    for (const int width : (narrow ? kNarrow : kWide)[static_cast<int>(scales)]) {
      if (width >= columns) return width;
    }
    return widest();
  }
};

// A K block's scales, where they vary by row: a float for each row, with a consumer lane's two side
// by side, then one for each 16 columns.
struct RowScaleStage {
  WF_HOST_DEVICE static constexpr int row(unsigned row) {
    return static_cast<int>(row / 16 * 64 + row % 8 * 8 + row / 8 % 2 * 4);
  }
  WF_HOST_DEVICE static constexpr int row_of_thread(unsigned thread) {
    return static_cast<int>(thread / 4 * 8);
  }
  WF_HOST_DEVICE static constexpr int column(unsigned column) {
    return static_cast<int>(4 * (HopperTile::kBlockM + column / HopperTile::kWidthStep));
  }
};

// With the cluster reduction in this one kind of kernel, ptxas would serialise wgmma.
WF_HOST_DEVICE constexpr bool has_cluster_reduce(bool narrow, bool a_in_registers,
                                                 bool b_mn_major) {
  return !(narrow && a_in_registers && b_mn_major);
}

// Stored 16-bit rows this far apart have the same offset in a sector: one alignment class.
inline constexpr int kAlignClasses = 16;

// A stage of an unaligned mma_a has one TMA box for each alignment class.
struct RealignedStage {
  bool mn_major;
  bool narrow;

  // TMA is slow with short boxes, but few kernels have room for longer ones.
  [[nodiscard]] WF_HOST_DEVICE constexpr int k_blocks() const { return mn_major || narrow ? 1 : 2; }

  // Boxes all start in the same bank, so each starts this many elements early.
  [[nodiscard]] WF_HOST_DEVICE constexpr int front_pad(int align_class) const {
    return mn_major ? align_class % 8 / 2 * kAlignClasses : 0;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int box_rows() const {
    return (mn_major ? HopperTile::kBlockK : HopperTile::kBlockM) / kAlignClasses;
  }
  // TMA is fastest with whole sectors, so a row has one spare sector.
  [[nodiscard]] WF_HOST_DEVICE constexpr int pitch() const {
    const int length = mn_major ? HopperTile::kBlockM : k_blocks() * HopperTile::kBlockK;
    return 2 * (front_pad(kAlignClasses - 1) + length + kAlignClasses);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int box_bytes() const { return box_rows() * pitch(); }
};

// A stage of a 4-bit weight: packed codes for several K blocks, then a scale for each chunk.
struct FourBitStage {
  static constexpr int kKBlocks = 4;
  static constexpr int kPackedBytes = HopperTile::kBlockM * kKBlocks * HopperTile::kBlockK / 2;
  static constexpr int kBytes = kPackedBytes + kPackedBytes / 4;
};

// The same for stored rows that start at any nibble, and so touch one more chunk.
template <bool MnMajor>
struct ShiftedStage {
  static constexpr int kStageK = FourBitStage::kKBlocks * HopperTile::kBlockK;
  static constexpr int kRows = MnMajor ? kStageK : HopperTile::kBlockM;
  static constexpr int kChunks = (MnMajor ? HopperTile::kBlockM : kStageK) / kChunkElements;
  static constexpr int kPitch = (kChunks + 1) * kChunkBytes;
  static constexpr int kScalePitch = 4 * kRows + 16;
  static constexpr int kScales = kRows * kPitch;
  static constexpr int kBytes = round_up(kScales + (kChunks + 1) * kScalePitch, kBoxAlignment);

  // Offset from kScales. The scales that a lane needs for 32 of K lie together.
  WF_HOST_DEVICE static constexpr int scale(unsigned row, int chunk) {
    constexpr unsigned kOctets = MnMajor ? 4 : 2;
    const unsigned place =
        row / (8 * kOctets) * 8 * kOctets + row % 8 * kOctets + row / 8 % kOctets;
    return chunk * kScalePitch + 4 * static_cast<int>(place);
  }
};

// Such a stage's nibbles are counted in 32 bits.
inline constexpr int kMaxShiftedRow = 1 << 23;

// A stage of a packed weight: one K block of eight strips, whichever way it is multiplied. It has
// their cells, then their records, then the scales as the consumers take them.
//
// Those are an entry for each pair of rows of each record: the pair of scales, then their second
// parts if they are split, then the zero points if they are subtracted.
struct PackedStage : PackedDecoding {
  static constexpr int kStrips = HopperTile::kBlockM / packed::kStripRows;
  static constexpr int kKBlocks = packed::kBlockK / HopperTile::kBlockK;
  static constexpr int kMaxStages = 16;  // each has a third barrier, for its records

  [[nodiscard]] WF_HOST_DEVICE constexpr int strip_bytes() const {
    return bits_of(code) / 4 * packed::kCellBytes;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int entry_words() const {
    return (splits_scales ? 2 : 1) * (subtracts ? 2 : 1);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int group_bytes() const {
    return kStrips * 8 * 4 * entry_words();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int records() const { return kStrips * strip_bytes(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int entries(const PackedFormat& format) const {
    return records() + kStrips * format.block_groups() * format.record_bytes();
  }
  [[nodiscard]] constexpr int bytes(const PackedFormat& format) const {
    return round_up(entries(format) + format.block_groups() * group_bytes(), kBoxAlignment);
  }
};

// The swizzle of the epilogue's staging buffer. It avoids bank conflicts for both output layouts,
// and repeats every 1024 bytes.
WF_HOST_DEVICE constexpr int staged_chunk_offset(int offset) {
  return offset ^ (offset >> 3 & 0x70);
}

struct PipelineShape {
  static constexpr int kMaxStages = 32;
  static constexpr int kPerWidth = 0;  // each tile width has its own tensor map

  int stages;
  int stage_bytes;
  int box_rows;            // or kPerWidth
  bool read_once = false;  // so L2 should keep other things instead

  [[nodiscard]] WF_HOST_DEVICE constexpr int bytes() const { return stages * stage_bytes; }
};

struct HopperShape {
  LoaderKind loader;
  int cluster;  // workgroups along M, which multicast mma_b to each other
  bool narrow;
  BlockScales block_scales;
  int k_shift;  // log2 of a K block's elements
  PipelineShape mma_a;
  PipelineShape mma_b;
  int addend_bytes;             // of a stage, which has no scales unless they are per row
  bool streaming_stores;        // the output would only push the operands out of L2
  bool cluster_reduce = false;  // a cluster holds a tile's splits, and reduces them
  int pdl_k_blocks = 0;         // of mma_a, prefetched into L2 under PDL
  int64_t counter_offset = -1;  // in the workspace, if tiles are scheduled dynamically
  Activation activation = {};   // of a gated kernel, which has one kind for each layout
  char* gates = nullptr;        // gate_bytes() for each of its workgroups

  static constexpr ActivationKind kOfHalves = ActivationKind::kSwiglu;
  static constexpr ActivationKind kOfInterleaved = ActivationKind::kClampedSwiglu;
  static constexpr int kMaxClusterSplits = 8;  // the largest cluster that every card takes
  static constexpr int kQueueStages = 8;
  static constexpr int kMaxAddendStages = 2;
  static constexpr int kQueueStageBytes = 192;
  static constexpr int kBlockScaleBytes = 4 * HopperTile::kWide;
  static constexpr int kStagingBytes = 2048;  // for each consumer warp

  // Offsets in shared memory. A barrier's bytes are never reused: see WgmmaSharedMap.
  static constexpr int kBarriersA = 0;
  static constexpr int kBarriersB = 16 * PipelineShape::kMaxStages;
  static constexpr int kQueueBarriers = 2 * kBarriersB;
  static constexpr int kQueue = kQueueBarriers + 16 * kQueueStages;
  static constexpr int kReduceBarriers = kQueue + kQueueStages * kQueueStageBytes;
  static constexpr int kNearTileEnd = kReduceBarriers + 8 * HopperTile::kConsumerWarps;
  static constexpr int kIndexBarrier = kNearTileEnd + 8;
  static constexpr int kIndex = kIndexBarrier + 8;
  static constexpr int kAddendBarriers = kIndex + 16;
  static constexpr int kMaxima = kAddendBarriers + 16 * kMaxAddendStages;
  static constexpr int kSmemA = 3 * kBoxAlignment;
  static_assert(kIndex % 16 == 0 && kMaxima + 4 * HopperTile::kConsumerWarps <= kSmemA);

  [[nodiscard]] constexpr bool is_dynamic() const { return counter_offset >= 0; }

  [[nodiscard]] WF_HOST_DEVICE constexpr int gate_bytes() const {
    return 2 * HopperTile::kBlockM * (narrow ? HopperTile::kNarrow : HopperTile::kWide);
  }

  // In half a unit's shared memory, a second one would cost an operand a stage.
  [[nodiscard]] WF_HOST_DEVICE constexpr int addend_stages() const {
    return narrow ? 1 : kMaxAddendStages;
  }

  // Block scales end each stage of mma_a.
  [[nodiscard]] WF_HOST_DEVICE constexpr int scales_in_stage() const {
    return mma_a.stage_bytes - kBlockScaleBytes;
  }

  // What one warp sends in a cluster reduction.
  WF_HOST_DEVICE static constexpr int warp_partial_bytes(int columns) {
    return 4 * 16 * round_up<unsigned>(columns, HopperTile::kWidthStep);
  }

  // Tensor cores read past a short stage, so the stages are not last.
  [[nodiscard]] WF_HOST_DEVICE constexpr int smem_b() const { return kSmemA + mma_a.bytes(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int staging() const { return smem_b() + mma_b.bytes(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int addends() const {
    return staging() + HopperTile::kConsumerWarps * kStagingBytes;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int tables() const {
    return addends() + addend_stages() * addend_bytes;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr bool has_row_scales() const {
    return addend_bytes > AddendMap::kColumnScales;
  }
  [[nodiscard]] constexpr bool decodes() const { return loader >= LoaderKind::kFourBit; }
  [[nodiscard]] constexpr int bytes() const {
    return decodes() && loader != LoaderKind::kPacked ? tables() + PairTables::kBytes : tables();
  }
};

}  // namespace wavefit
