// The workgroup shapes of the kernels that use no matrix instructions.
#pragma once

#include "layout/four_bit.h"

namespace wavefit {

// Shared memory of the kernels that look nibbles up one at a time. Sixteen values lie in sixteen
// banks, so no lookup conflicts.
struct NibbleTables {
  static constexpr int kNestedCode = 4 * 16;
  static constexpr int kBytes = kNestedCode + 4 * kNestedCodeSize;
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
  static constexpr int kSharedBytes = NibbleTables::kBytes + 4 * kThreads * kTokens;
};

// The fp32 GEMM's tile is square. These are its places in shared memory, after a word for each
// warp.
struct Fp32Tile {
  static constexpr int kThreads = 256;
  static constexpr int kSide = 64;
  static constexpr int kDepth = 32;
  static constexpr int kWeights = 4 * kThreads / 32;
  static constexpr int kTokens = kWeights + 4 * kSide * kDepth;
  static constexpr int kTables = kTokens + 4 * kSide * kDepth;
  static constexpr int kSharedBytes = kTables + NibbleTables::kBytes;
};

inline constexpr int kJoinThreads = 256;

// A workgroup quantises one block of the largest size at a time.
struct QuantizeTile {
  static constexpr int kThreads = 256;
  static constexpr int kThreadElements = kMaxBlockSize / kThreads;
  static constexpr int kSharedBytes = 544;
};

// Each warp compresses one group of scales at a time.
struct NestScalesTile {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kSharedBytes = 4 * kNestedCodeSize + 16 * kWarps;
};

// The kernels that only stream give each thread this many 16-byte vectors.
struct StreamTile {
  static constexpr int kThreads = 256;
  static constexpr int kVectors = 4;
  static constexpr int kBytes = 16 * kThreads * kVectors;
};

}  // namespace wavefit
