// Keeps wide loads of 4-bit rows aligned for any K.
//
// Rows are stored with no padding, so row r starts (r * K) % span elements past a multiple of
// `span`. That lead repeats every few rows; rows that share it are a phase. A kernel takes its rows
// from one phase, starts each at the boundary before it, and puts `lead` zeros in front of the
// activations. When `span` divides K there is one phase and no lead.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "formats/bnb4.h"

namespace wavefit {

constexpr int phase_count(int n, int k, int span) {
  return k % span == 0 ? 1 : min(span / (k & -k), n);  // span is a power of two
}

// Rows phase, phase + phases, phase + 2 * phases and so on, of a weight stored [n, k].
class RowPhase {
 public:
  WF_HOST_DEVICE RowPhase(int n, int k, int span, int phases, int phase)
      : phases_(phases),
        phase_(phase),
        rows_(ceil_div(n - phase, phases)),
        lead_(static_cast<int>(int64_t{phase} * k & (span - 1))),
        first_chunk_(static_cast<uint32_t>((int64_t{phase} * k - lead_) >> kChunkShift)),
        chunk_stride_(static_cast<uint32_t>(int64_t{phases} * k >> kChunkShift)) {}

  [[nodiscard]] WF_HOST_DEVICE int rows() const { return rows_; }
  [[nodiscard]] WF_HOST_DEVICE int lead() const { return lead_; }

  // The weight's row for this phase's row `index`.
  [[nodiscard]] WF_HOST_DEVICE int row(int index) const { return phase_ + index * phases_; }

  // How many of this phase's rows lie before the weight's `row`.
  [[nodiscard]] WF_HOST_DEVICE int rows_before(int row) const {
    return ceil_div(row - phase_, phases_);
  }

  // The chunk in which that row starts, counting its lead.
  [[nodiscard]] WF_HOST_DEVICE uint32_t first_chunk(int index) const {
    return first_chunk_ + static_cast<uint32_t>(index) * chunk_stride_;
  }

 private:
  int phases_;
  int phase_;
  int rows_;
  int lead_;
  uint32_t first_chunk_;
  uint32_t chunk_stride_;
};

// Copies of 16-bit activations for the copy engine, which skips only whole vectors of a lead. Each
// copy has `step` more zeros in front of every token than the one before, and the first has none.
struct ShiftedTokens {
  int step;
  int pitch;

  static constexpr ShiftedTokens of(int k) { return {min(k & -k, 8), round_up(k + 7, 64)}; }

  [[nodiscard]] constexpr int copies() const { return 8 / step; }
  [[nodiscard]] constexpr int64_t copy_bytes(int64_t tokens) const { return 2 * tokens * pitch; }
};

// Sums on their way to a join. A phase's rows are not neighbours in the output, so eight tokens of
// a row lie together, and fill a sector.
struct PhasedSums {
  static constexpr int kTokens = 8;

  int tokens;
  int rows;

  [[nodiscard]] WF_HOST_DEVICE constexpr int index(int split, int token, int row) const {
    return ((split * ceil_div(tokens, kTokens) + token / kTokens) * rows + row) * kTokens +
           token % kTokens;
  }
};

}  // namespace wavefit
