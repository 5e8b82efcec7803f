// What a scheduler hands to a main loop and its epilogue.
#pragma once

#include "isa/isa.h"
#include "ops/matmul/common/params.h"

namespace wavefit {

// Positions are in the whole GEMM, also along a ragged axis.
struct GemmTile {
  static constexpr int kWhole = -1;

  int batch;
  int row;
  int column;
  int rows;  // that exist: fewer than the schedule's at an edge
  int columns;
  int k_begin;
  int k_end;
  int partial;  // its index among the partials, or kWhole
  bool biased;  // false past the last group, where the result is zero
};

// Whether its tiles come from the dense scheduler, and not the group scheduler.
WF_DEVICE bool is_dense(const GemmParams& p) {
  return p.matmul.ragged == Ragged::kNone && p.list == nullptr;
}

// The GEMM that a batch belongs to. `Uniform` promises that the whole wave asks for the same one.
template <bool Uniform = false>
WF_DEVICE Matmul matmul_of(const GemmParams& p, int batch) {
  if (p.list == nullptr) return p.matmul;
  struct {
    uint64_t words[sizeof(Matmul) / 8];
  } entry;
  const auto* source = reinterpret_cast<const uint64_t*>(p.list + batch);
  WF_UNROLL
  for (uint64_t& word : entry.words)
    word = Uniform ? isa::load_uniform<uint64_t>(source++) : isa::load<uint64_t>(source++);
  return bit_cast<Matmul>(entry);
}

}  // namespace wavefit
