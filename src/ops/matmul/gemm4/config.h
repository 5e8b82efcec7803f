// How the small-M 4-bit kernels divide their work.
#pragma once

#include "core/arithmetic.h"
#include "core/floats.h"
#include "formats/bnb4.h"
#include "ops/common/tiles.h"

namespace wavefit {

// How a workgroup's warps divide its work.
struct WarpGrid {
  int row_warps;  // warps side by side along N, which share activations
  int slices;     // sliced-K: warps that alternate K blocks, and are reduced at the end

  [[nodiscard]] WF_HOST_DEVICE constexpr int count() const { return row_warps * slices; }
};

// How a problem is divided among workgroups. The workgroup index runs over token tiles first, so
// that neighbours share weights in L2, then over splits, alignment classes and row tiles.
struct TileSchedule {
  WarpGrid warps;
  int token_tiles;
  int splits;     // of split-K, whose partials go through the workspace
  int tile_rows;  // of the weight
  int k_per_split;
  int stages;  // of the pipeline
};

// After the main loop, the warps' accumulators overwrite shared memory.
class AccumulatorMap {
 public:
  // Four more floats put the tokens of one store instruction in different banks.
  WF_HOST_DEVICE constexpr AccumulatorMap(int rows, int tokens, int base = 0)
      : base_(base), pitch_(4 * (round_up(rows, 32) + 4)), tokens_(tokens) {}

  [[nodiscard]] WF_HOST_DEVICE constexpr int at(int slice, int token, int row) const {
    return base_ + (slice * tokens_ + token) * pitch_ + 4 * row;
  }
  [[nodiscard]] constexpr int bytes(int slices) const { return slices * tokens_ * pitch_; }

 private:
  int base_;
  int pitch_;
  int tokens_;
};

// In the SIMT GEMM each of four warps owns `rows` of the weight, for `tokens` at a time.
struct SimtTile {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;

  int rows;
  int tokens;
};

// With an untransposed weight, a lane owns a column and the warps divide K.
struct UntransposedTile {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kColumns = 32;
  static constexpr int kTokens = 8;
  static constexpr int kSharedBytes = CodeTables::kBytes + 4 * kThreads * kTokens;
};

inline constexpr int kReduceThreads = 256;

enum class Gemm4Method : uint8_t { kSimt, kUntransposed, kMma, kRaggedMma, kWgmma, kUnaligned };

// What tells one compiled kernel from another.
struct Gemm4Variant {
  FloatType type;
  Gemm4Method method;
  int tokens;
  int rows = 0;         // of each warp, for the SIMT kernels
  bool merged = false;  // it takes several weights

  bool operator==(const Gemm4Variant&) const = default;
};

}  // namespace wavefit
