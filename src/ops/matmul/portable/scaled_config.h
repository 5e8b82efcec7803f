// The scaled main loop's tile shapes on each target, its instruction order and its shared memory.
//
// It always has swap_ab: a tile's rows are the weight's (mma_a), and its columns are tokens.
#pragma once

#include "arch/matrix_fragments.h"
#include "arch/target.h"
#include "formats/eight_bit.h"
#include "formats/preshuffle.h"
#include "ops/matmul/portable/config.h"

namespace wavefit {

// Whether a kernel gives FP8 to mma.sync, and if so whether each 128 of K is then added in fp32.
enum class Fp8Mma : uint8_t { kNone, kPromoting, kFast };

// What tells one compiled kernel from another, on any target.
struct ScaledVariant {
  static constexpr int kUsualPreload = -1;

  int tokens;
  MatrixType type;  // A is the weight
  bool has_blocks;  // of scales
  int preload = kUsualPreload;
  Fp8Mma fp8 = Fp8Mma::kNone;
  int sliced_rows = 0;  // if not 0, all waves have these rows, and take K blocks in turn

  [[nodiscard]] WF_HOST_DEVICE constexpr bool promotes() const {
    return has_blocks || fp8 == Fp8Mma::kPromoting;
  }
};

struct ScaledShape {
  static constexpr int kFragmentRows = 16;
  static constexpr int kVectorBytes = preshuffle::kVectorBytes;

  ScaledVariant variant;
  Target target;
  int waves;          // each has rows of its own, and all of the tokens
  int wave_rows;      // of one wave
  int k_block_bytes;  // of one row

  // Before a K block's first MMA come up to this many shared memory reads, beyond that MMA's own,
  // and up to this many global loads of the next K block.
  int dsrd_preload = 0;
  int dvmem_preload = 0;

  [[nodiscard]] WF_HOST_DEVICE constexpr int lanes() const { return target.wave_size; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int threads() const { return waves * lanes(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_sliced() const { return variant.sliced_rows > 0; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int rows() const {
    return is_sliced() ? wave_rows : waves * wave_rows;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int element_bytes() const { return size_of(variant.type); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int block_k() const {
    return k_block_bytes / element_bytes();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int vectors() const {
    return k_block_bytes / kVectorBytes;
  }

  // FP8 becomes fp16 where no MMA takes it. Each vector then becomes two, one in each plane.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool widens() const {
    return is_fp8(variant.type) && target.k_fp8 == 0;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int planes() const { return widens() ? 2 : 1; }

  // A wave's access gives each lane a vector, and covers this many rows and vectors of each row.
  // Both operands are read that way, so they have K in the same order.

  [[nodiscard]] WF_HOST_DEVICE constexpr int access_rows() const {
    return target.has_mma() ? 8 : 16;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int access_vectors() const {
    return target.repeats_operands() ? 1 : lanes() / access_rows();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int row_of(unsigned lane) const {
    return static_cast<int>(target.has_mma() ? lane / 4 : lane % 16);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int vector_of(unsigned lane) const {
    return static_cast<int>(target.has_mma() ? lane % 4 : lane / 16 % access_vectors());
  }

  // The weight's row for a row of an MMA. On RDNA3 this makes a lane's accumulators adjacent.
  [[nodiscard]] WF_HOST_DEVICE constexpr int weight_row(int row) const {
    return target.repeats_operands() ? row % 2 * 8 + row / 2 : row;
  }

  // A K step is the least K that fills whole accesses and whole MMAs.
  [[nodiscard]] WF_HOST_DEVICE constexpr int k_step_accesses() const {
    const int bytes = matrix_k(target, variant.type) * element_bytes();
    return max(bytes / (access_vectors() * kVectorBytes), 1);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int k_steps() const {
    return vectors() / (access_vectors() * k_step_accesses());
  }

  // Of one thread in one K block.
  [[nodiscard]] WF_HOST_DEVICE constexpr int token_loads() const {
    return variant.tokens * vectors() / threads();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int loads() const {
    return token_loads() + wave_rows / access_rows() * (vectors() / access_vectors());
  }

  // Of a fragment of tokens, over one K step.
  [[nodiscard]] WF_HOST_DEVICE constexpr int fragment_reads() const {
    return kFragmentRows / access_rows() * k_step_accesses() * planes();
  }

  // Shared memory has two stages, which the epilogue reuses. Each has a K block's tokens, plane by
  // plane, and with block scales a float for each thread. Then come the saved tile, the rows'
  // scales, the rows' bias and the tokens' scales.

  // The padding avoids bank conflicts.
  [[nodiscard]] WF_HOST_DEVICE constexpr int token_pitch() const {
    const int bytes = planes() * k_block_bytes;
    if (target.has_mma()) return bytes | 64;
    return bytes + lanes() / 2;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int block_scales() const {
    return variant.tokens * token_pitch();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int stage_bytes() const {
    return block_scales() + (variant.has_blocks ? 4 * threads() : 0);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int staged_tokens() const {
    return min(variant.tokens, 32);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int staged_pitch() const { return 4 * rows() + 16; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int saved_tile() const {
    return max(2 * stage_bytes(), staged_tokens() * staged_pitch());
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int row_scales() const {
    return saved_tile() + kSavedTileBytes;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int row_bias() const { return row_scales() + 4 * rows(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int token_scales() const {
    return row_bias() + 4 * rows();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int shared_bytes() const {
    if (is_sliced()) return waves * 4 * wave_rows * variant.tokens;  // only the accumulators
    return token_scales() + 4 * variant.tokens;
  }

  // The workgroups that a compute unit's registers hold.
  [[nodiscard]] WF_HOST_DEVICE constexpr int min_resident() const {
    return target.has_few_registers || waves == 4 ? 2 : 1;
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_built() const {
    if (variant.fp8 != Fp8Mma::kNone) return target.has_mma();
    if (is_sliced() || variant.tokens > 128) return target.unit == MatrixUnit::kMfma;
    if (variant.preload != ScaledVariant::kUsualPreload) return target.has_preload_table;
    // The largest tile lacks the registers or the shared memory for widened operands.
    return variant.tokens <= 64 || !widens();
  }
};

// K blocks are as large as the registers allow, since a workgroup has only one in flight.
WF_HOST_DEVICE constexpr ScaledShape scaled_shape(const Target& target, ScaledVariant variant) {
  const int tokens = variant.tokens;
  ScaledShape shape = {.variant = variant,
                       .target = target,
                       .waves = tokens > 64 ? 8 : 4,
                       .wave_rows = 32,
                       .k_block_bytes = 128};
  if (variant.fp8 != Fp8Mma::kNone) shape.target.k_fp8 = target.k_int8;
  if (shape.is_sliced()) {
    shape.waves = 8;
    shape.wave_rows = variant.sliced_rows;
    return shape;
  }
  if (target.has_preload_table) {
    // These are tiles that have published preloads.
    if (tokens < 32)
      shape.k_block_bytes = 256 * shape.element_bytes();
    else
      shape.k_block_bytes = tokens > 64 ? 128 * shape.element_bytes() : 256;
    shape.dsrd_preload = shape.dvmem_preload =
        variant.preload == ScaledVariant::kUsualPreload ? 4 : variant.preload;
    return shape;
  }
  if (target.unit == MatrixUnit::kMfma && tokens < 64) shape.k_block_bytes = 256;
  if (tokens > 128) shape.k_block_bytes = 64;  // for two stages in 64 KB
  // To promote, a wave holds 128 of K for its rows, and two more accumulator
  // fragments.
  if (target.has_few_registers || (target.has_mma() && variant.promotes())) {
    shape.waves = tokens < 32 ? 4 : 8;
    shape.wave_rows = 16;
  } else if (target.has_mma() && tokens > 64) {
    shape.k_block_bytes = 64;
  }
  // gfx942's larger tiles load the tokens first, and the weight among their MMAs.
  const bool spreads = target.unit == MatrixUnit::kMfma && tokens >= 64;
  shape.dsrd_preload = 2;
  shape.dvmem_preload = spreads ? shape.token_loads() : shape.loads();
  return shape;
}

}  // namespace wavefit
