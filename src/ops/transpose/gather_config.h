// The tile of the gathering transpose, which takes what the packed one does not.
#pragma once

#include "ops/transpose/config.h"

namespace wavefit {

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
//
// Shared memory holds the aligned vectors that cover the input's runs. A staged address equals the
// input's modulo 16, so nothing is shifted. Places there count bytes, or nibbles for such elements.
struct GatherTile {
  static constexpr int kThreads = 256;
  static constexpr int kMaxRuns = 512;
  static constexpr int kMaxRunElements = 1024;  // of the output
  static constexpr int kSectorBytes = 32;
  static constexpr int kRunBytes = 16;  // in a table

  // An axis may be cut in two places, each of which has a shorter last tile.
  static constexpr int kNoEdge = 2;

  struct Axis {
    SmallDivisor extent;
    int edge;  // its place in TileWalk::edge_axes, or kNoEdge
    int staged_step;
    int64_t step;  // in bytes, on its side
  };

  struct Axes {
    int rank;
    Axis axes[kMaxAxes];
  };

  // A run is whole inner axes, times a stretch of one more. Where the tile's extent along that axis
  // is too long for one run, it is taken in pieces.
  struct Side {
    Axes runs;
    int run_count;
    int inner;
    int stretch;
    Axis stretch_axis;  // whose `step` is a whole piece's
    SmallDivisor pieces;
  };

  Side in;
  Side out;
  SmallDivisor in_vectors;  // that may be needed to cover a run
  Axes out_inner;
  int64_t edge_sizes[2];
  int edge_extents[2];
  int staged_bytes;
  int swizzle_shift;     // or 0 for none
  bool has_whole_words;  // in each output run

  WF_HOST_DEVICE static constexpr int word_elements(int bits) { return max(32 / bits, 1); }
  WF_HOST_DEVICE static constexpr int place_row_bytes(int bits) {
    return 4 * (2 * word_elements(bits) - 1);
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr unsigned out_elements() const {
    return out.inner * out.stretch;
  }

  // Offsets in shared memory, after the staged input.
  [[nodiscard]] WF_HOST_DEVICE constexpr int in_runs() const { return staged_bytes; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int out_runs() const {
    return in_runs() + kRunBytes * in.run_count;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int places() const {
    return out_runs() + kRunBytes * out.run_count;
  }
  [[nodiscard]] constexpr int shared_bytes(int bits) const {
    return places() + ceil_div<int>(out_elements(), word_elements(bits)) * place_row_bytes(bits);
  }

  // A gather steps through the stage at any stride, so each word is moved within its panel by
  // higher bits of its address. The planner chooses which.
  WF_HOST_DEVICE static constexpr unsigned swizzled(unsigned byte, int shift, unsigned word_bytes) {
    return byte ^ (byte >> shift & (kPanelBytes - word_bytes));
  }
};

}  // namespace wavefit
