// Joins a split tile's parts inside the cluster that made them, with no workspace or second kernel.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/hopper/device/jobs.h"

namespace wavefit {

// Consumer warp w of workgroup w % splits gets the sums of the other workgroups' warps w, as they
// lie in the lanes, and adds them to its own in order. They land where its rings were.
//
// Gives whether this warp now holds its rows' whole sums. If not, it has nothing more to do.
template <int MostWidth, class Sum>
WF_DEVICE bool join_in_cluster(isa::WideAccumulators<MostWidth, Sum>& sums, int splits, int rows,
                               int columns, int base, int warp) {
  constexpr int kFourBytes = 16 * kWarpSize;  // four sums of each lane
  const int rank = isa::rank_in_cluster();
  const int round = static_cast<int>(static_cast<unsigned>(warp) / splits);
  const int owner = warp - round * splits;
  const int part_bytes = HopperShape::joined_part_bytes(columns);
  const int barrier = base + HopperShape::kJoinBarriers + 8 * warp;
  int address =
      base + HopperShape::kLeftRing + round * (splits - 1) * part_bytes + 16 * isa::fresh_lane();
  if (isa::elected()) {
    isa::init_barrier(barrier, 1);
    isa::arrive_expecting(barrier, (splits - 1) * part_bytes);
  }
  isa::warp_barrier();
  isa::cluster_barrier();
  if (16 * warp >= rows) return false;

  if (rank != owner) {
    address = isa::address_in(owner, address + (rank < owner ? rank : rank - 1) * part_bytes);
    const int landed = isa::address_in(owner, barrier);
    WF_UNROLL
    for (int i = 0; i < MostWidth / 2; i += 4) {
      if (i % 8 == 0 && 2 * i >= columns) break;
      Vector<Sum, 4> four;
      WF_UNROLL
      for (int j = 0; j < 4; ++j) four[j] = sums.values[i + j];
      isa::send(address + i / 4 * kFourBytes, four, landed);
    }
    return false;
  }

  isa::wait_for_phase(barrier, 0);
  WF_NO_UNROLL
  for (int part = 1; part < splits; ++part, address += part_bytes) {
    // Four loads at once. What they bring past the tile's width goes to sums that are not stored.
    WF_UNROLL
    for (int first = 0; first < MostWidth / 2; first += 16) {
      if (2 * first >= columns) break;
      Vector<Sum, 4> fours[4];
      WF_UNROLL
      for (int i = 0; i < 4; ++i)
        fours[i] = isa::load_shared<Vector<Sum, 4>>(address + (first / 4 + i) * kFourBytes);
      WF_UNROLL
      for (int i = 0; i < 16; ++i) isa::add_in_place(sums.values[first + i], fours[i / 4][i % 4]);
    }
  }
  return true;
}

}  // namespace wavefit
