// The tiles and index maps of the two transpose kernels.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace wavefit {

inline constexpr int kMaxAxes = 8;

// Tiles are numbered like an odometer, whose first axis turns fastest.
struct TileWalk {
  struct Axis {
    uint32_t tiles;
    int64_t in_step;  // in bytes
    int64_t out_step;
  };

  int rank;
  Axis axes[kMaxAxes];
  int edge_axes[2];  // those whose last tile may be short, or -1
};

// ---- The packed transpose, for two long axes ----

// A panel is one pass over the banks: what a group of 32 threads moves as words.
inline constexpr int kPanelBytes = 128;
inline constexpr int kPanelVectors = kPanelBytes / 16;
inline constexpr int kGroupThreads = 32;

// Rows are contiguous in the input, and columns in the output.
struct PackedTile {
  int bits;        // of an element
  int in_panels;   // in a row
  int out_panels;  // in a column
  bool ragged;     // takes any pitch and alignment
  int threads = 256;
  // From the threads, never from the waves: half of a 64-lane wave is a group.
  int groups = threads / kGroupThreads;

  bool operator==(const PackedTile&) const = default;

  [[nodiscard]] WF_HOST_DEVICE constexpr int rows() const {
    return out_panels * kPanelBytes * 8 / bits;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int columns() const {
    return in_panels * kPanelBytes * 8 / bits;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int vector_elements() const { return 128 / bits; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int word_elements() const { return max(32 / bits, 1); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int word_bytes() const { return max(bits / 8, 4); }
  [[nodiscard]] WF_HOST_DEVICE constexpr int shared_bytes() const {
    return columns() * out_panels * kPanelBytes;
  }

  // Shared memory holds the tile already transposed. The swizzle sends the eight lanes that share
  // a row, and so write columns a vector apart, to different banks.
  [[nodiscard]] WF_HOST_DEVICE constexpr int staged(unsigned column, unsigned byte) const {
    const unsigned swizzle = column / vector_elements() % kPanelVectors * 16;
    return static_cast<int>((byte / kPanelBytes * columns() + column) * kPanelBytes +
                            (byte % kPanelBytes ^ swizzle));
  }
};

WF_HOST_DEVICE constexpr PackedTile packed_tile(int bits, bool ragged) noexcept {
  return {.bits = bits,
          .in_panels = bits >= 32 ? 2 : 1,
          .out_panels = bits >= 16 ? 2 : 1,
          .ragged = ragged};
}

// Where output columns are not aligned, a tile also loads this many bytes' worth of the rows before
// its own, so that it stores whole sectors of the cache. Half sectors take a fifth longer.
inline constexpr int kHaloBytes = 32;

// ---- The gathering transpose, for everything else ----

// Exact while the dividend times the divisor is below 2^31.
struct SmallDivisor {
  uint32_t divisor;
  uint32_t reciprocal;

  static constexpr SmallDivisor of(int64_t value) {
    return {static_cast<uint32_t>(value), static_cast<uint32_t>(ceil_div(int64_t{1} << 31, value))};
  }

  // Gives the remainder, and leaves the quotient in `value`.
  WF_HOST_DEVICE uint32_t take(uint32_t& value) const {
    const auto quotient = static_cast<uint32_t>(uint64_t{2 * value} * reciprocal >> 32);
    const uint32_t remainder = value - quotient * divisor;
    value = quotient;
    return remainder;
  }
};

// A gathered tile is a box of the tensor. Seen from either side, it is some contiguous runs.
struct GatherTile {
  static constexpr int kThreads = 256;
  static constexpr int kVectors = 4;  // that a thread loads
  static constexpr int kStagedBytes = 16 * kThreads * kVectors;
  static constexpr int kMaxOutRuns = kThreads;
  static constexpr int kLongRunBytes = 256;
  static constexpr int kRunTable = kStagedBytes;
  static constexpr int kInnerTable = kRunTable + 16 * kMaxOutRuns;
  static constexpr int kSharedBytes = kInnerTable + 4 * 2 * kLongRunBytes;
  static constexpr int kNoEdge = 2;

  struct Axis {
    SmallDivisor extent;
    int edge;         // its place in TileWalk::edge_axes, or kNoEdge
    int staged_step;  // in elements
    int64_t step;     // in bytes, on its side
  };

  struct Axes {
    int rank;
    Axis axes[kMaxAxes];
  };

  // A run is whole inner axes, times a stretch of one more.
  struct Side {
    Axes runs;
    int run_count;
    SmallDivisor inner;
    Axis stretch;
    SmallDivisor accesses;  // for each run: vectors of the input, or words of the output
    bool aligned;           // every run starts and ends on such an access
  };

  Side in;
  Side out;
  Axes out_inner;
  int64_t edge_sizes[2];
  int edge_extents[2];

  // Shared memory holds the input's runs. A gather steps through them at any stride, so each unit
  // of `unit_bytes` is moved within its panel by the higher bits of its address.
  WF_HOST_DEVICE static constexpr int staged(unsigned byte, unsigned unit_bytes) {
    const unsigned units = kPanelBytes / unit_bytes;
    const unsigned panel = byte / kPanelBytes;
    return static_cast<int>(byte ^ (panel ^ panel / units) % units * unit_bytes);
  }
};

}  // namespace wavefit
