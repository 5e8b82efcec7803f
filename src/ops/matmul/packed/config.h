// The small-M kernels for packed weights, and on AMD for NF4 and FP4 too: their tiles, and what the
// host passes to them.
#pragma once

#include "arch/target.h"
#include "ops/matmul/common/params.h"

namespace wavefit {

// A warp takes two strips: neighbours or, with SwiGLU, the same one of gate and of up. A
// workgroup's threads are 32 x slices x row_warps, and its slices take K blocks in turn.
struct StripTile {
  static constexpr int kStrips = 2;
  static constexpr int kRows = kStrips * packed::kStripRows;
  static constexpr int kSimtTokens = 4;
  static constexpr int kStages = 2;  // more in flight only make memory less efficient

  // In shared memory a warp's accumulators are [tokens, kRows]. Four more floats put the tokens of
  // one store in different banks.
  static constexpr int kTokenBytes = 4 * (kRows + 4);

  // Registers limit the warps of the wider tiles.
  WF_HOST_DEVICE static constexpr int max_warps(int tokens) {
    return tokens <= 8 ? 16 : tokens == 16 ? 12 : 8;
  }
};

// A stage of a warp's pipeline: each strip's cells, each strip's records, and the activations.
struct PackedStageMap {
  static constexpr int kTokenBytes = 2 * packed::kBlockK;

  int record_bytes;  // of one strip
  int activations;
  int bytes;

  static constexpr PackedStageMap of(const PackedFormat& format, int tokens) {
    const int records = format.block_groups() * format.record_bytes();
    const int activations =
        round_up(StripTile::kStrips * (format.block_cells() * packed::kCellBytes + records), 128);
    return {records, activations, activations + tokens * kTokenBytes};
  }

  // Neighbouring tokens are read together, four vectors of each, so they take opposite halves of
  // the banks.
  WF_HOST_DEVICE static constexpr int vector(unsigned token, unsigned vector) {
    return static_cast<int>(token * kTokenBytes + (vector ^ token % 2 * 4) * 16);
  }
};

struct PackedVariant {
  FloatType type;
  PackedCode code;
  int tokens;
  bool has_codebook = false;  // so it has bitsandbytes' layout, and `code` only says 4 bits
  int pairs = 1;              // of strips, that a wave takes. Two halve its loads of activations

  bool operator==(const PackedVariant&) const = default;
};

// On AMD's matrix units a whole wave takes the two strips. Shared memory has a table of pairs, then
// each strip's nested code. The accumulators later take their place.
struct WaveTile {
  WF_HOST_DEVICE static constexpr bool has_tables(PackedVariant variant) {
    return variant.has_codebook || !is_integer(variant.code);
  }

  // With the tables gfx942 holds one workgroup, which must keep enough loads in flight by itself.
  WF_HOST_DEVICE static constexpr int max_threads(const Target& target, PackedVariant variant) {
    return has_tables(variant) && !target.has_few_registers && variant.pairs == 1 ? 1024 : 512;
  }

  // Puts neighbouring tokens 16 banks apart, of 32 or of 64.
  static constexpr int kTokenBytes = 4 * (StripTile::kRows + 16);

  WF_HOST_DEVICE static constexpr int pair_table_bytes(const Target& target) {
    return 256 * 4 * target.banks;
  }
  static constexpr int table_bytes(const Target& target) {
    return pair_table_bytes(target) + StripTile::kStrips * 4 * kNestedCodeSize;
  }

  // A lane of RDNA4 holds twice as much of each operand as one of CDNA, and of RDNA3 four times.
  WF_HOST_DEVICE static constexpr bool is_built(const Target& target, PackedVariant variant) {
    if (variant.pairs > 1)
      return target.unit == MatrixUnit::kMfma && variant.tokens > 16 && bits_of(variant.code) == 4;
    const int doublings = (variant.tokens > 16 ? 1 : 0) + (bits_of(variant.code) > 4 ? 1 : 0);
    const int room = target.repeats_operands() ? 0 : target.has_few_registers ? 1 : 2;
    return !target.has_mma() && doublings <= room;
  }
};

// One of the weights of a launch. No tile has rows of two, except with SwiGLU.
struct PackedPart {
  PackedWeight weight;
  MatrixStack out;
  MatrixStack bias;
  FloatType bias_type;
  int first_tile;    // along the grid's x
  Weight4bit coded;  // if it has a codebook. `weight` then gives only the sizes
};

// The grid has the tiles of rows along x, and those of tokens along y. `matmul` is the first
// part's. The parts have one format and one K.
struct PackedParams : GemmParams {
  PackedPart parts[kMaxMerged];
  int slices;
  PackedStageMap stage;
  int warp_bytes;  // of shared memory
  bool gated;
};

// to[row, i] = from[row, order[i]], through the epilogue. A null `order` changes nothing.
struct GatherParams {
  MatrixStack from;  // [batches, tokens, columns]
  MatrixStack to;
  MatrixStack bias;
  const int32_t* order;  // [groups, columns]
  const int32_t* ends;   // of the groups, along the tokens; or null, if each batch is one
  int groups;
  int batches;
  int tokens;
  int columns;
  int padded_columns;  // of `to`, which gets zeros
  FloatType from_type;
  FloatType to_type;
  FloatType bias_type;
  Epilogue epilogue;
};

}  // namespace wavefit
