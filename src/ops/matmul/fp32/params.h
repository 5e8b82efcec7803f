// The tile of the fp32 kernel, and what the host passes to it.
#pragma once

#include "ops/common/tiles.h"
#include "ops/matmul/common/matmul.h"

namespace wavefit {

// The fp32 GEMM's square tile, and its offsets in shared memory, after a word for each warp.
struct Fp32Tile {
  static constexpr int kThreads = 256;
  static constexpr int kSide = 64;
  static constexpr int kBlockK = 32;
  static constexpr int kWeights = 4 * kThreads / 32;
  static constexpr int kTokens = kWeights + 4 * kSide * kBlockK;
  static constexpr int kTables = kTokens + 4 * kSide * kBlockK;
  static constexpr int kSharedBytes = kTables + CodeTables::kBytes;
};

struct Fp32Gemm {
  Matmul matmul;       // the weight is mma_a
  MatrixStack addend;  // what an accumulating epilogue adds, of the result's type
  uint32_t* maxima;    // [batches, splits]: the bits of each split's largest scale
  int splits;          // 0 if each workgroup reads the scales itself
};

template <class Weight>
struct Fp32GemmParams : Fp32Gemm {
  Weight weight;
};

}  // namespace wavefit
