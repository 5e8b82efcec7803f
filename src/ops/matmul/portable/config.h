// The portable main loop's tile shapes on each target, and its shared memory map.
#pragma once

#include "core/floats.h"
#include "ops/common/tiles.h"
#include "ops/matmul/portable/operand_tile.h"

namespace wavefit {

enum class TileSize : uint8_t { kLarge, kWide, kSquare, kNarrow };
enum class OperandA : uint8_t { kAligned, kUnaligned, kFourBit };

// What tells one compiled kernel from another, on any target.
struct PortableVariant {
  TileSize size;
  OperandA mma_a;
  bool a_mn_major;
  bool b_mn_major;
  bool checked;  // it has bounds checks, and takes operands of any form
  SharedPolicy policy = SharedPolicy::kBySize;

  constexpr bool operator==(const PortableVariant&) const = default;

  // Edge tiles skip the MMAs past N. They skip those past M too where swap_ab cannot make that N.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool skips_rows() const {
    return !a_mn_major && b_mn_major && mma_a == OperandA::kAligned;
  }
};

struct TypedVariant {
  FloatType type;
  PortableVariant form;
};

// M counts the rows of mma_a, and N those of mma_b.
inline constexpr int kPortableTileM = 128;  // of all but the large tile
inline constexpr int kNarrowTileN = 32;

// The epilogue stages accumulators in shared memory, all of M and this much of N in each pass. The
// swizzle suits each target's fragments, and reads of 4 x 4 blocks along either axis.
inline constexpr int kEpilogueTileN = 64;

WF_HOST_DEVICE constexpr SharedTile epilogue_layout(const Target& target, int tile_m) {
  return {.rows = tile_m,
          .vectors = kEpilogueTileN / 4,
          .swizzle = target.unit == MatrixUnit::kRdna4Wmma ? 0x465C64U : 0x265C64U};
}

inline constexpr int kSavedTileBytes = 48;

struct PortableShape {
  PortableVariant variant;
  FragmentShape fragment;
  int tile_n;
  int block_k;
  int waves_m;
  int waves_n;
  int stages;  // K blocks in flight or in use

  [[nodiscard]] WF_HOST_DEVICE constexpr int tile_m() const {
    return variant.size == TileSize::kLarge ? 2 * kPortableTileM : kPortableTileM;
  }

  // Of a SIMD's two waves, one multiplies while the other reads its fragments.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_staggered() const {
    return variant.size == TileSize::kLarge;
  }

  // The large tile has no registers left for the group scheduler, and its stages may take all of
  // the shared memory.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool takes_groups() const {
    return variant.size != TileSize::kLarge;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr bool saves_tile() const {
    return variant.size != TileSize::kLarge;
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr int threads() const {
    return waves_m * waves_n * fragment.lanes();
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr OperandTile mma_a() const {
    LoadPath path = aligned_path();
    if (variant.mma_a == OperandA::kUnaligned) path = LoadPath::kRealigned;
    if (variant.mma_a == OperandA::kFourBit) path = LoadPath::kDequant;
    return {fragment, tile_m(),           block_k, waves_m, threads(),
            stages,   variant.a_mn_major, false,   path,    variant.policy};
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr OperandTile mma_b() const {
    return {fragment,           tile_n, block_k,        waves_n,       threads(), stages,
            variant.b_mn_major, true,   aligned_path(), variant.policy};
  }

  // Shared memory has A's stages, B's stages, the saved tile and a 4-bit weight's two tables, in
  // that order. The epilogue reuses the stages.
  [[nodiscard]] WF_HOST_DEVICE constexpr int saved_tile() const {
    return max(mma_a().bytes() + mma_b().bytes(),
               epilogue_layout(fragment.target, tile_m()).bytes());
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int tables() const {
    return saved_tile() + (saves_tile() ? kSavedTileBytes : 0);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int shared_bytes() const {
    return tables() + (variant.mma_a == OperandA::kFourBit ? CodeTables::kBytes : 0);
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_padded() const {
    return mma_a().layout().padding + mma_b().layout().padding > 0;
  }

  // RDNA has too few registers for the wide tile.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_built() const {
    if (variant.size == TileSize::kLarge) return fragment.target.unit == MatrixUnit::kMfma;
    if (variant.policy != SharedPolicy::kBySize)
      return fragment.target.copies_by_wave && aligned_path() == LoadPath::kAsync;
    return variant.size != TileSize::kWide || !fragment.target.has_few_registers;
  }

 private:
  // gfx942's direct copies move only 4 bytes a lane, and RDNA has none. On gfx950 the compiler's
  // waits for a 4-bit weight would drain them.
  [[nodiscard]] WF_HOST_DEVICE constexpr LoadPath aligned_path() const {
    const bool drains = fragment.target.copies_by_wave && variant.mma_a == OperandA::kFourBit;
    return fragment.target.async_copy_bytes == 16 && !drains ? LoadPath::kAsync
                                                             : LoadPath::kRegisters;
  }
};

WF_HOST_DEVICE constexpr PortableShape portable_shape(const Target& target,
                                                      PortableVariant variant) {
  if (variant.size == TileSize::kNarrow) {
    return {.variant = variant,
            .fragment = {target},
            .tile_n = kNarrowTileN,
            .block_k = 64,
            .waves_m = 4,
            .waves_n = target.has_few_registers ? 2 : 1,
            .stages = target.has_mma() && variant.mma_a == OperandA::kAligned ? 4 : 3};
  }
  const bool large = variant.size == TileSize::kLarge;
  return {.variant = variant,
          .fragment = {target},
          .tile_n = variant.size == TileSize::kSquare ? 128 : 256,
          .block_k = target.min_shared_kib <= 64 && !large ? 32 : 64,
          .waves_m = 2,
          .waves_n = 4,
          .stages = large ? 2 : 3};
}

}  // namespace wavefit
