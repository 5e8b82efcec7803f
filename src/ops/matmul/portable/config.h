// The tiles of the portable main loop on each target, and the map of its shared memory.
#pragma once

#include "core/floats.h"
#include "ops/common/tiles.h"
#include "ops/matmul/portable/operand_tile.h"

namespace wavefit {

enum class TileSize : uint8_t { kWide, kSquare, kNarrow };
enum class LeftOperand : uint8_t { kAligned, kUnaligned, kFourBit };

// What tells one compiled kernel from another, on any target.
struct PortableVariant {
  TileSize size;
  LeftOperand mma_a;
  bool a_mn_major;
  bool b_mn_major;
  bool checked;  // it takes edges, and operands of any form

  constexpr bool operator==(const PortableVariant&) const = default;

  // Short tiles skip columns. They skip rows too where no swap can make those the columns.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool skips_rows() const {
    return !a_mn_major && b_mn_major && mma_a == LeftOperand::kAligned;
  }
};

struct TypedVariant {
  FloatType type;
  PortableVariant form;
};

// A tile has this many lines of the left operand. Those of the right are its columns.
inline constexpr int kPortableRows = 128;
inline constexpr int kNarrowColumns = 32;

// The epilogue passes sums through shared memory, all rows and this many columns at a time. The
// swizzle suits each target's fragments, and reads of 4 x 4 blocks along either axis.

inline constexpr int kPassColumns = 64;

WF_HOST_DEVICE constexpr SharedTile staged_sums(const Target& target) {
  return {.runs = kPortableRows,
          .vectors = kPassColumns / 4,
          .flips = target.unit == MatrixUnit::kRdna4Wmma ? 0x465C64U : 0x265C64U};
}

inline constexpr int kParkedTileBytes = 48;

struct PortableShape {
  PortableVariant variant;
  FragmentShape fragment;
  int columns;
  int depth;  // of one step
  int waves_down;
  int waves_across;
  int stages;  // steps that are on their way or in use, at least 3
  SharedPolicy policy = SharedPolicy::kBySize;

  [[nodiscard]] WF_HOST_DEVICE constexpr int threads() const {
    return waves_down * waves_across * fragment.lanes();
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr OperandTile mma_a() const {
    Feed feed = aligned_feed();
    if (variant.mma_a == LeftOperand::kUnaligned) feed = Feed::kRealigned;
    if (variant.mma_a == LeftOperand::kFourBit) feed = Feed::kDecoded;
    return {fragment, kPortableRows,      depth, waves_down, threads(),
            stages,   variant.a_mn_major, false, feed,       policy};
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr OperandTile mma_b() const {
    return {fragment,           columns, depth,          waves_across, threads(), stages,
            variant.b_mn_major, true,    aligned_feed(), policy};
  }

  // The left buffers come first, then the right, the tile's description and a 4-bit weight's two
  // tables. The epilogue reuses the buffers.
  [[nodiscard]] WF_HOST_DEVICE constexpr int parked_tile() const {
    return max(mma_a().bytes() + mma_b().bytes(), staged_sums(fragment.target).bytes());
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int tables() const {
    return parked_tile() + kParkedTileBytes;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int shared_bytes() const {
    return tables() + (variant.mma_a == LeftOperand::kFourBit ? CodeTables::kBytes : 0);
  }

  // RDNA has too few registers for the wide tile.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_built() const {
    return variant.size != TileSize::kWide || !fragment.target.has_few_registers;
  }

 private:
  // gfx942's direct copies move only 4 bytes a lane, and RDNA has none.
  [[nodiscard]] WF_HOST_DEVICE constexpr Feed aligned_feed() const {
    return fragment.target.async_copy_bytes == 16 ? Feed::kCopied : Feed::kLoaded;
  }
};

WF_HOST_DEVICE constexpr PortableShape portable_shape(const Target& target,
                                                      PortableVariant variant) {
  if (variant.size == TileSize::kNarrow) {
    return {.variant = variant,
            .fragment = {target},
            .columns = kNarrowColumns,
            .depth = 64,
            .waves_down = 4,
            .waves_across = target.has_few_registers ? 2 : 1,
            .stages = target.has_mma() && variant.mma_a == LeftOperand::kAligned ? 4 : 3};
  }
  return {.variant = variant,
          .fragment = {target},
          .columns = variant.size == TileSize::kWide ? 256 : 128,
          .depth = target.least_shared_kib <= 64 ? 32 : 64,
          .waves_down = 2,
          .waves_across = 4,
          .stages = 3};
}

}  // namespace wavefit
