// The tile of the fp32 kernel, and what the host passes to it.
#pragma once

#include "ops/common/tiles.h"
#include "ops/matmul/common/matmul.h"
#include "ops/matmul/common/schedule.h"

namespace wavefit {

// Its tile has 128 rows of the weight. The offsets in shared memory follow a word for each warp.
struct Fp32Tile {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 128;
  static constexpr int kBlockK = 32;
  static constexpr int kOperandBytes = 4 * (kRows + 1) * kBlockK;
  static constexpr int kWeights = 4 * kThreads / 32;
  static constexpr int kTokens = kWeights + kOperandBytes;
  static constexpr int kTables = kTokens + kOperandBytes;
  static constexpr int kSharedBytes = kTables + CodeTables::kBytes;
};

struct Fp32Variant {
  bool packed;
  int tokens;  // of a tile

  bool operator==(const Fp32Variant&) const = default;
  [[nodiscard]] WF_HOST_DEVICE constexpr int resident() const { return tokens == 32 ? 3 : 2; }
};

struct Fp32Gemm {
  Matmul matmul;  // the weight is mma_a
  GemmSchedule schedule;
  float* partials;     // if K is split
  MatrixStack addend;  // what an accumulating epilogue adds, of the result's type
  uint32_t* maxima;    // [batches, scale_splits]: the bits of each split's largest scale
  int scale_splits;    // 0 if each workgroup reads the scales itself
};

template <class Weight>
struct Fp32GemmParams : Fp32Gemm {
  Weight weight;
};

}  // namespace wavefit
