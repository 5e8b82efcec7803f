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
  int slices;     // warps that take turns along K, whose sums are added at the end

  [[nodiscard]] WF_HOST_DEVICE constexpr int count() const { return row_warps * slices; }
};

// How a problem is dealt to workgroups. The workgroup index runs over token tiles first, so that
// neighbours share weights in L2, then over splits, phases and groups of rows.
struct TileSchedule {
  WarpGrid warps;
  int token_tiles;
  int splits;  // parts of K, whose sums go through the workspace if there is more than one
  int group_rows;
  int k_per_split;
  int stages;  // steps that shared memory holds
};

// When the main loop is over, the warps' sums overwrite shared memory.
class SumMap {
 public:
  // Four more floats put the tokens of one store instruction in different banks.
  WF_HOST_DEVICE constexpr SumMap(int rows, int tokens, int base = 0)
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

// In the product with an untransposed weight, a lane owns a column and the warps share out K.
struct UntransposedTile {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kColumns = 32;
  static constexpr int kTokens = 8;
  static constexpr int kSharedBytes = CodeTables::kBytes + 4 * kThreads * kTokens;
};

inline constexpr int kJoinThreads = 256;

enum class Gemm4Method : uint8_t { kSimt, kUntransposed, kMma, kRaggedMma, kWgmma, kPhased };

// What tells one compiled kernel from another.
struct Gemm4Variant {
  FloatType type;
  Gemm4Method method;
  int tokens;
  int rows = 0;  // of each warp, for the SIMT kernels

  bool operator==(const Gemm4Variant&) const = default;
};

}  // namespace wavefit
