// The CPU GEMM's inner loops, in the best form that this processor can run.
#pragma once

#include <cstdint>

#include "backends/cpu/weight_tile.h"
#include "core/floats.h"

namespace wavefit::cpu {

inline constexpr int kDotRows = 4;
inline constexpr int kDotMultiple = 16;  // floats in the widest vector
inline constexpr int kInterleavedRuns = 4;

// The product of two floats that are no smaller is not subnormal.
inline constexpr float kTiny = 0x1p-63F;

// Rows of `length` floats, which is a multiple of kDotMultiple.
struct DotOperands {
  const float* weights[kDotRows];
  const float* activations;
  int64_t activation_pitch;
  int tokens;
  int length;
  float* acc;  // token t and row r add to acc[t * acc_pitch + r]
  int acc_pitch;
};

// Decoding a vector of codes gives a vector of even columns, and one of odd columns. So the loops
// over a quantised weight keep columns in *split order*: of each two vectors, the even ones first.
// They all leave NVFP4's global scales to the caller.
struct TileLoops {
  // Fills scratch.values, in the columns' own order.
  void (*dequantize)(const WeightTile& tile, TileScratch& scratch);

  // a @ w.T: sums[row] += the tile's row times the activations, which are in split order.
  void (*multiply_rows)(const WeightTile& tile, const TileProduct& product, TileScratch& scratch);

  // a @ w: sums[column] += the tile's column times the activations. The sums are in split order.
  void (*multiply_columns)(const WeightTile& tile, const TileProduct& product,
                           TileScratch& scratch);

  // These put a multiple of kChunkElements floats into split order, and back.
  void (*split)(float* values, int64_t count);
  void (*join)(float* values, int64_t count);
};

// In every loop, a token's results do not depend on the other tokens, or on how many there are.
struct InnerLoops {
  const char* name;
  TileLoops tiles;

  // Widens 16-bit elements, of which there are a multiple of kDotMultiple.
  void (*widen)(const void* elements, FloatType type, int count, float* out);

  // Rounds any number of floats to `type`, as round_to does.
  void (*narrow)(const float* values, FloatType type, int count, void* out);

  // Puts element i of each of kInterleavedRuns runs side by side, at out + i * pitch.
  void (*interleave)(const float* const* runs, int length, float* out, int pitch);

  void (*dot)(const DotOperands& operands);

  // Whether any of a multiple of kDotMultiple floats is below kTiny, but not zero.
  bool (*has_tiny)(const float* values, int count);
};

const InnerLoops& inner_loops();

// Null if this processor, or this build, has no SIMD loops. WAVEFIT_SIMD may name a lower level.
const InnerLoops* simd_loops(const char* most);

}  // namespace wavefit::cpu
