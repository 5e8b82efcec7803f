// The small-M kernel for a preshuffled 8-bit weight. It takes the weight as mma_a.
#pragma once

#include "ops/matmul/common/matmul.h"

namespace wavefit {

// A workgroup takes one strip of 16 rows of the weight, and its warps take K blocks in turn.
struct Gemm8Tile {
  static constexpr int kRows = 16;
  static constexpr int kTokens = 8;
  static constexpr int kBlockK = 128;
  static constexpr int kMaxWarps = 16;
  static constexpr int kWarpBytes = 4 * kRows * kTokens;  // of shared memory, for its accumulators
};

struct Gemm8Params : ScaledMatmul {
  int prefetch_bytes;  // of each strip, before the PDL wait
};

}  // namespace wavefit
