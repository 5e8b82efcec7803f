// The order of a transpose's tiles, and the packed kernel's tile.
#pragma once

#include <bit>
#include <cstdint>

#include "core/arithmetic.h"

namespace wavefit {

inline constexpr int kMaxAxes = 8;

// Divides any 32-bit number with one multiplication.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  int shift;

  static constexpr Divisor of(uint32_t value) {
    const int shift = std::bit_width(value - 1);
    return {value, static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1),
            shift};
  }

  // Gives the remainder, and leaves the quotient in `index`.
  WF_HOST_DEVICE uint32_t take(uint32_t& index) const {
    const auto quotient =
        static_cast<uint32_t>(((uint64_t{index} * multiplier >> 32) + index) >> shift);
    const uint32_t remainder = index - quotient * value;
    index = quotient;
    return remainder;
  }
};

// Tiles are numbered like an odometer, whose first axis turns fastest.
struct TileWalk {
  struct Axis {
    Divisor tiles;
    int64_t in_step;  // in bytes
    int64_t out_step;
  };

  int rank;
  Axis axes[kMaxAxes];
  int edge_axes[2];  // those whose last tile may be short, or -1
};

// ---- The packed transpose, for long runs in both the input and the output ----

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
  bool spans;      // its rows or columns run through several axes, so tables say where they start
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

  // Offsets in shared memory, after the tile.
  [[nodiscard]] WF_HOST_DEVICE constexpr int row_starts() const {
    return columns() * out_panels * kPanelBytes;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int column_starts() const {
    return row_starts() + (spans ? 8 * rows() : 0);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int shared_bytes() const {
    return column_starts() + (spans ? 8 * columns() : 0);
  }

  // Shared memory holds the tile already transposed. The swizzle sends the eight lanes that share
  // a row, and so write columns a vector apart, to different banks.
  [[nodiscard]] WF_HOST_DEVICE constexpr int staged(unsigned column, unsigned byte) const {
    const unsigned swizzle = column / vector_elements() % kPanelVectors * 16;
    return static_cast<int>((byte / kPanelBytes * columns() + column) * kPanelBytes +
                            (byte % kPanelBytes ^ swizzle));
  }
};

WF_HOST_DEVICE constexpr PackedTile packed_tile(int bits, bool ragged,
                                                bool spans = false) noexcept {
  return {.bits = bits,
          .in_panels = bits >= 32 ? 2 : 1,
          .out_panels = bits >= 16 ? 2 : 1,
          .ragged = ragged,
          .spans = spans};
}

// Where output columns are not aligned, a tile also loads this many bytes' worth of the rows before
// its own, so that it stores whole sectors of the cache. Half sectors take a fifth longer.
inline constexpr int kHaloBytes = 32;

}  // namespace wavefit
