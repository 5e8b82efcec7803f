// The tile of the fp32 kernel, and what the host passes to it.
#pragma once

#include "ops/common/tiles.h"
#include "ops/matmul/common/matmul.h"

namespace wavefit {

// The fp32 GEMM's tile is square. These are its places in shared memory, after a word for each
// warp.
struct Fp32Tile {
  static constexpr int kThreads = 256;
  static constexpr int kSide = 64;
  static constexpr int kDepth = 32;
  static constexpr int kWeights = 4 * kThreads / 32;
  static constexpr int kTokens = kWeights + 4 * kSide * kDepth;
  static constexpr int kTables = kTokens + 4 * kSide * kDepth;
  static constexpr int kSharedBytes = kTables + CodeTables::kBytes;
};

struct Fp32GemmParams {
  Matmul matmul;  // the weight is its left operand
  Weight4bit weight;
  Codebook codebook;
  MatrixStack addend;  // what is added if product.epilogue.accumulate, of the result's type
  uint32_t* maxima;    // [batches, parts]: the bits of each part's largest scale
  int parts;           // 0 if each workgroup reads the scales itself
};

}  // namespace wavefit
