// The tiles of the portable main loop on each family, and the map of its shared memory.
#pragma once

#include "core/floats.h"
#include "formats/bnb4.h"
#include "ops/matmul/portable/operand_tile.h"

namespace wavefit {

enum class TileSize : uint8_t { kWide, kSquare, kNarrow };
enum class LeftOperand : uint8_t { kAligned, kUnaligned, kFourBit };

// What tells one compiled kernel from another, on any family.
struct PortableVariant {
  TileSize size;
  LeftOperand left;
  bool left_by_lines;
  bool right_by_lines;
  bool checked;  // it takes edges, and operands of any form

  constexpr bool operator==(const PortableVariant&) const = default;

  // Short tiles skip columns. They skip rows too where no swap can make those the columns.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool skips_rows() const {
    return !left_by_lines && right_by_lines && left == LeftOperand::kAligned;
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
// swizzle suits each family's fragments, and reads of 4 x 4 blocks along either axis.

inline constexpr int kPassColumns = 64;

WF_HOST_DEVICE constexpr SharedTile staged_sums(Family family) {
  return {.runs = kPortableRows,
          .vectors = kPassColumns / 4,
          .flips = family == Family::kRdna4 ? 0x465C64U : 0x265C64U};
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

  [[nodiscard]] WF_HOST_DEVICE constexpr OperandTile left() const {
    Feed feed = aligned_feed();
    if (variant.left == LeftOperand::kUnaligned) feed = Feed::kRealigned;
    if (variant.left == LeftOperand::kFourBit) feed = Feed::kDecoded;
    return {fragment, kPortableRows,         depth, waves_down, threads(),
            stages,   variant.left_by_lines, false, feed,       policy};
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr OperandTile right() const {
    return {
        fragment, columns,        depth, waves_across, threads(), stages, variant.right_by_lines,
        true,     aligned_feed(), policy};
  }

  // The left buffers come first, then the right, the tile's description and a 4-bit weight's two
  // tables. The epilogue reuses the buffers.
  [[nodiscard]] WF_HOST_DEVICE constexpr int parked_tile() const {
    return greater(left().bytes() + right().bytes(), staged_sums(fragment.family).bytes());
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int nibble_table() const {
    return parked_tile() + kParkedTileBytes;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int nested_code() const {
    return nibble_table() + static_cast<int>(sizeof(Codebook));
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int shared_bytes() const {
    return variant.left == LeftOperand::kFourBit ? nested_code() + 4 * kNestedCodeSize
                                                 : nibble_table();
  }

  // RDNA has too few registers for the wide tile.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_built() const {
    return variant.size != TileSize::kWide || !is_rdna(fragment.family);
  }

 private:
  // gfx942's direct copies move only 4 bytes a lane, and RDNA has none.
  [[nodiscard]] WF_HOST_DEVICE constexpr Feed aligned_feed() const {
    const Family family = fragment.family;
    return family == Family::kNvidia || family == Family::kCdna4 ? Feed::kCopied : Feed::kLoaded;
  }
};

WF_HOST_DEVICE constexpr PortableShape portable_shape(Family family, PortableVariant variant) {
  if (variant.size == TileSize::kNarrow) {
    return {.variant = variant,
            .fragment = {family},
            .columns = kNarrowColumns,
            .depth = 64,
            .waves_down = 4,
            .waves_across = is_rdna(family) ? 2 : 1,
            .stages = family == Family::kNvidia && variant.left == LeftOperand::kAligned ? 4 : 3};
  }
  const bool has_64_kib = family == Family::kCdna3 || is_rdna(family);
  return {.variant = variant,
          .fragment = {family},
          .columns = variant.size == TileSize::kWide ? 256 : 128,
          .depth = has_64_kib ? 32 : 64,
          .waves_down = 2,
          .waves_across = 4,
          .stages = 3};
}

}  // namespace wavefit
