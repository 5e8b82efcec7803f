// The tiles of the scaled main loop on each target, the order of its step, and its shared memory.
//
// The weight is the left operand, so its lines are a tile's rows. The columns are called tokens.
#pragma once

#include "arch/matrix_fragments.h"
#include "arch/target.h"
#include "formats/eight_bit.h"
#include "formats/preshuffle.h"
#include "ops/matmul/portable/config.h"

namespace wavefit {

// What tells one compiled kernel from another, on any target.
struct ScaledVariant {
  static constexpr int kUsualPreload = -1;

  int tokens;
  MatrixType type;  // A is the weight
  bool has_blocks;  // of scales
  int preload = kUsualPreload;
};

struct ScaledShape {
  static constexpr int kFragmentLines = 16;
  static constexpr int kPieceBytes = preshuffle::kPieceBytes;

  ScaledVariant variant;
  Target target;
  int waves;       // each has rows of its own, and all of the tokens
  int wave_rows;   // of one wave
  int step_bytes;  // of one line

  // Before a step's first matrix instruction come this many reads of shared memory, beyond that
  // instruction's own, and this many loads of the next step. A step may have fewer.
  int dsrd_preload = 0;
  int dvmem_preload = 0;

  [[nodiscard]] WF_HOST_DEVICE constexpr int lanes() const { return target.wave_size; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int threads() const { return waves * lanes(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int rows() const { return waves * wave_rows; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int element_bytes() const { return size_of(variant.type); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int depth() const { return step_bytes / element_bytes(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int pieces() const { return step_bytes / kPieceBytes; }

  // FP8 becomes fp16 where no instruction takes it, and each piece then fills two vectors.
  [[nodiscard]] WF_HOST_DEVICE constexpr bool widens() const {
    return is_fp8(variant.type) && target.k_fp8 == 0;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int planes() const { return widens() ? 2 : 1; }

  // A wave's access gives each lane a piece, and covers these lines and these pieces of each. Both
  // operands come that way, so their depths are in the same order.

  [[nodiscard]] WF_HOST_DEVICE constexpr int access_lines() const {
    return target.has_mma() ? 8 : 16;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int access_pieces() const {
    return target.repeats_operands() ? 1 : lanes() / access_lines();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int line_of(unsigned lane) const {
    return static_cast<int>(target.has_mma() ? lane / 4 : lane % 16);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int piece_of(unsigned lane) const {
    return static_cast<int>(target.has_mma() ? lane % 4 : lane / 16 % access_pieces());
  }

  // The row that a line of an instruction gets. On RDNA3 this makes a lane's sums neighbours.
  [[nodiscard]] WF_HOST_DEVICE constexpr int row_for(int line) const {
    return target.repeats_operands() ? line % 2 * 8 + line / 2 : line;
  }

  // A slice is the least depth that fills whole accesses and whole instructions.
  [[nodiscard]] WF_HOST_DEVICE constexpr int slice_accesses() const {
    const int bytes = matrix_k(target, variant.type) * element_bytes();
    return max(bytes / (access_pieces() * kPieceBytes), 1);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int slices() const {
    return pieces() / (access_pieces() * slice_accesses());
  }

  // Of one thread in one step.
  [[nodiscard]] WF_HOST_DEVICE constexpr int token_loads() const {
    return variant.tokens * pieces() / threads();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int loads() const {
    return token_loads() + wave_rows / access_lines() * (pieces() / access_pieces());
  }

  // Of a fragment of tokens, over one slice.
  [[nodiscard]] WF_HOST_DEVICE constexpr int fragment_reads() const {
    return kFragmentLines / access_lines() * slice_accesses() * planes();
  }

  // Shared memory has two buffers. Each has a step's tokens, a plane after a plane, and then with
  // block scales a float for each thread. The epilogue stages its sums over them. After that come
  // the tile's description, and its rows' scales, its rows' bias and its tokens' scales.

  // The padding keeps each phase of a read off its own banks.
  [[nodiscard]] WF_HOST_DEVICE constexpr int token_pitch() const {
    const int bytes = planes() * step_bytes;
    if (target.has_mma()) return bytes | 64;
    return bytes + lanes() / 2;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int block_scales() const {
    return variant.tokens * token_pitch();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int buffer_bytes() const {
    return block_scales() + (variant.has_blocks ? 4 * threads() : 0);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int staged_tokens() const {
    return min(variant.tokens, 32);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int staged_pitch() const { return 4 * rows() + 16; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int parked_tile() const {
    return max(2 * buffer_bytes(), staged_tokens() * staged_pitch());
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int row_scales() const {
    return parked_tile() + kParkedTileBytes;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int row_bias() const { return row_scales() + 4 * rows(); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int token_scales() const {
    return row_bias() + 4 * rows();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int shared_bytes() const {
    return token_scales() + 4 * variant.tokens;
  }

  // The workgroups that a compute unit's registers hold.
  [[nodiscard]] WF_HOST_DEVICE constexpr int least_resident() const {
    return target.has_few_registers || waves == 4 ? 2 : 1;
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr bool is_built() const {
    if (variant.preload != ScaledVariant::kUsualPreload) return target.has_preload_table;
    // The tallest tile lacks the registers or the shared memory for widened operands.
    return variant.tokens <= 64 || !widens();
  }
};

// Steps are as deep as the registers allow, since a step is all that a workgroup has in flight.
WF_HOST_DEVICE constexpr ScaledShape scaled_shape(const Target& target, ScaledVariant variant) {
  const int tokens = variant.tokens;
  ScaledShape shape = {.variant = variant,
                       .target = target,
                       .waves = tokens > 64 ? 8 : 4,
                       .wave_rows = 32,
                       .step_bytes = 128};
  if (target.has_preload_table) {
    // These are tiles that have published preloads.
    if (tokens < 32)
      shape.step_bytes = 256 * shape.element_bytes();
    else
      shape.step_bytes = tokens > 64 ? 128 * shape.element_bytes() : 256;
    shape.dsrd_preload = shape.dvmem_preload =
        variant.preload == ScaledVariant::kUsualPreload ? 4 : variant.preload;
    return shape;
  }
  if (target.unit == MatrixUnit::kMfma && tokens < 64) shape.step_bytes = 256;
  // With block scales a wave holds its rows of a whole block, and two more fragments of sums.
  if (target.has_few_registers || (target.has_mma() && variant.has_blocks)) {
    shape.waves = tokens < 32 ? 4 : 8;
    shape.wave_rows = 16;
  } else if (target.has_mma() && tokens > 64) {
    shape.step_bytes = 64;
  }
  // gfx942's taller tiles send for the tokens first, and for the weight among their arithmetic.
  const bool spreads = target.unit == MatrixUnit::kMfma && tokens >= 64;
  shape.dsrd_preload = 2;
  shape.dvmem_preload = spreads ? shape.token_loads() : shape.loads();
  return shape;
}

}  // namespace wavefit
