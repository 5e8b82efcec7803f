// Workgroup shapes and maps of shared memory that several operations share.
#pragma once

#include "formats/bnb4.h"

namespace wavefit {

// Shared memory of the kernels that look nibbles up one at a time. Sixteen values lie in sixteen
// banks, so no lookup conflicts.
struct CodeTables {
  static constexpr int kScaleTable = 4 * 16;
  static constexpr int kBytes = kScaleTable + 4 * kNestedCodeSize;
};

// Shared memory starts with these. The pair table has a row for each value of a packed byte and,
// in that row, a copy of its two 16-bit values for each bank, so that no lookup conflicts.
struct PairTables {
  static constexpr int kPairRowBytes = 128;
  static constexpr int kScaleTable = 256 * kPairRowBytes;
  static constexpr int kBytes = kScaleTable + 4 * kNestedCodeSize;
};

// Elementwise kernels give each thread this many 16-byte vectors.
struct StreamTile {
  static constexpr int kThreads = 256;
  static constexpr int kVectors = 4;
  static constexpr int kBytes = 16 * kThreads * kVectors;
};

// The weights that one launch may take.
inline constexpr int kMaxMerged = 3;

// Of a grid-stride kernel.
inline constexpr int kStridingThreads = 256;

}  // namespace wavefit
