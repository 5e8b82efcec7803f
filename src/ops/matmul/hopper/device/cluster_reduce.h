// Split-K reduction inside a cluster, with no workspace or second kernel.
#pragma once

#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

// Consumer warp w of workgroup w % splits receives the partials of the other workgroups' warps w,
// in the stages' memory, and adds them to its own in order.
//
// Returns whether this warp now holds the result. If not, it has nothing more to do.
template <int MaxWidth, class Acc>
WF_DEVICE bool reduce_in_cluster(isa::WideAccumulators<MaxWidth, Acc>& acc, int splits, int rows,
                                 int columns, int base, int warp) {
  constexpr int kWarpVectorBytes = 16 * kWarpSize;  // four accumulators of each lane
  const int rank = isa::rank_in_cluster();
  const int round = static_cast<int>(static_cast<unsigned>(warp) / splits);
  const int owner = warp - round * splits;
  const int partial_bytes = HopperShape::warp_partial_bytes(columns);
  const int barrier = base + HopperShape::kReduceBarriers + 8 * warp;
  int address =
      base + HopperShape::kSmemA + round * (splits - 1) * partial_bytes + 16 * isa::fresh_lane();
  if (isa::elected()) {
    isa::init_barrier(barrier, 1);
    isa::arrive_expecting(barrier, (splits - 1) * partial_bytes);
  }
  isa::warp_barrier();
  isa::cluster_barrier();
  if (16 * warp >= rows) return false;

  if (rank != owner) {
    address = isa::address_in(owner, address + (rank < owner ? rank : rank - 1) * partial_bytes);
    const int landed = isa::address_in(owner, barrier);
    WF_UNROLL
    for (int i = 0; i < MaxWidth / 2; i += 4) {
      if (i % 8 == 0 && 2 * i >= columns) break;
      Vector<Acc, 4> four;
      WF_UNROLL
      for (int j = 0; j < 4; ++j) four[j] = acc.values[i + j];
      isa::store_async(address + i / 4 * kWarpVectorBytes, four, landed);
    }
    return false;
  }

  isa::wait_for_phase(barrier, 0);
  WF_NO_UNROLL
  for (int split = 1; split < splits; ++split, address += partial_bytes) {
    // Four loads at once. Columns past the tile's width are never stored.
    WF_UNROLL
    for (int first = 0; first < MaxWidth / 2; first += 16) {
      if (2 * first >= columns) break;
      Vector<Acc, 4> fours[4];
      WF_UNROLL
      for (int i = 0; i < 4; ++i)
        fours[i] = isa::load_shared<Vector<Acc, 4>>(address + (first / 4 + i) * kWarpVectorBytes);
      WF_UNROLL
      for (int i = 0; i < 16; ++i) isa::add_in_place(acc.values[first + i], fours[i / 4][i % 4]);
    }
  }
  return true;
}

}  // namespace wavefit
