// A left operand whose stored rows start anywhere. Rows 16 apart start at the same place in a
// sector, so each of the 16 phases is a tensor that the copy engine can read, in boxes that are
// a little longer. The consumers shift them into registers.
#pragma once

#include "isa/wide_wgmma.h"
#include "ops/matmul/hopper/device/jobs.h"

namespace wavefit {

// Stored rows run along the depth, or along the lines if `MnMajor`.
template <class T, bool MnMajor, bool Narrow>
class RealignedLeft {
 public:
  static constexpr int kFeederWarps = 2;
  static constexpr int kSlotSteps = RealignedSlot{MnMajor, Narrow}.steps();
  static constexpr bool kHasMap = false;
  using Params = RealignedParams;
  using Slice = Words<4>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return kFeederWarps; }

  WF_DEVICE static void feed(const Params& p, int base, const GemmTile& foreseen, int thread) {
    if (thread < kPhases) isa::prefetch_map(p.phase_maps[thread]);
    const int first = isa::uniform(thread / kWarpSize) * kBoxesPerFeeder;
    Ring ring = left_ring(p.shape, base);
    // A wide kernel's feeders have no registers to spare for the foreseen tile.
    for_each_job(base, Narrow ? foreseen : GemmTile{}, [&](const GemmTile& tile) {
      const auto batch_start = static_cast<int>(tile.batch * p.matmul.mma_a.batch_stride);
      int starts[kBoxesPerFeeder];
      WF_UNROLL
      for (int i = 0; i < kBoxesPerFeeder; ++i)
        starts[i] = ((batch_start + lead_of(p, 0, first + i)) & -kPhases) - head_start(first + i);
      const uint64_t policy = isa::cache_policy(p.shape.mma_a.read_once);
      const bool copies = isa::elected();
      WF_NO_UNROLL
      for (int k = tile.k_begin; k < tile.k_end;
           k += kSlotSteps * HopperTile::kDepth, ring.advance()) {
        const int element = MnMajor ? tile.row : k;
        const auto row = static_cast<int>(static_cast<unsigned>(MnMajor ? k : tile.row) / kPhases);
        ring.wait_until_empty();
        if (copies && tile.rows > 0) {
          WF_UNROLL
          for (int i = 0; i < kBoxesPerFeeder; ++i)
            isa::tma_load(ring.slot() + (first + i) * kBoxBytes, p.phase_maps[first + i],
                          {starts[i] + element, row}, ring.full(), policy);
        }
        if (copies)
          isa::arrive_expecting(ring.full(), tile.rows > 0 ? kBoxesPerFeeder * kBoxBytes : 0);
        isa::warp_barrier();
      }
    });
  }

  WF_DEVICE RealignedLeft(const HopperParams& /*p*/, int /*base*/, int warp) : warp_(warp) {}

  // Few lanes that load together may meet in a bank. So along the depth, each half of a warp's
  // rows is two phases eight apart, which are both odd or both even, and put_in_order undoes that.
  // Along the lines, a lane's two elements come from two phases, whose head starts keep the lanes
  // apart.
  WF_DEVICE void start(const HopperParams& p, const GemmTile& tile) {
    const unsigned lane = isa::fresh_lane();
    WF_UNROLL
    for (int i = 0; i < kOffsets; ++i) {
      const int half = MnMajor ? i / 2 : static_cast<int>(lane / 4 % 2);
      const int phase = 8 * half + 2 * static_cast<int>(MnMajor ? lane % 4 : warp_ % 4U) + i % 2;
      const int lead = lead_of(p, tile.batch, phase);
      const int element =
          MnMajor ? head_start(phase) + lead + 16 * warp_ + lane / 4 : lead / 2 * 2 + lane % 4 * 2;
      const int row = MnMajor ? 0 : warp_ / 4 * 4 + static_cast<int>(lane / 8);
      offsets_[i] = isa::pinned(phase * kBoxBytes + row * kPitch + 2 * element);
      if constexpr (!MnMajor) odd_[i] = isa::uniform(lead % 2) != 0;
    }
    depth_left_ = isa::uniform(tile.k_end - tile.k_begin);
  }

  WF_DEVICE void read(Slice (&slices)[2], int slot, int step, int first_slice) {
    WF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int octet = 2 * first_slice + i / 2;
      uint32_t& pair = slices[i / 4][i % 4];
      if constexpr (MnMajor) {
        const int address = slot + octet / 2 * kPitch + i % 2 * 16;
        const int* offsets = offsets_ + i / 2 % 2 * 2;
        pair = isa::permute_bytes(isa::load_shared<uint16_t>(address + offsets[0]),
                                  isa::load_shared<uint16_t>(address + offsets[1]), 0x5410);
      } else {
        const int address = slot + step * kBoxRowBytes + offsets_[i % 2] + octet * 16;
        pair = isa::load_shared<uint32_t>(address);
        if (odd_[i % 2])
          pair = isa::funnel_shift(pair, isa::load_shared<uint32_t>(address + 4), 16);
      }
    }
    if constexpr (!MnMajor) {
      if (depth_left_ < 32) clear_past_depth(slices);
      depth_left_ -= 32;
    }
  }

  // The warpgroup's sums change places, so that each warp has 16 neighbouring rows. `scratch` is
  // this warp's 1 KB, and the other warps' lie kStagingBytes apart.
  template <int MostWidth>
    requires(!MnMajor)
  WF_DEVICE void put_in_order(isa::WideAccumulators<MostWidth>& sums, int columns,
                              int scratch) const {
    const int lane = isa::fresh_lane();
    const int own = warp_ % 4;
    const int to = scratch + (lane / 8 - own) * HopperShape::kStagingBytes +
                   ((8 * own + lane % 4) * 16 + lane / 4 % 2 * 8);
    const int turn = lane / 8 % 2 * 64;  // or two warps' places would share banks
    const int from = scratch + (16 * lane ^ own % 2 * 64);
    WF_UNROLL
    for (int first = 0; first < MostWidth / 2; first += 8) {
      if (2 * first >= columns) break;
      float* eight = sums.values + first;
      isa::team_barrier(warp_ / 4, 4 * kWarpSize);
      WF_UNROLL
      for (int i = 0; i < 4; ++i)
        isa::store_shared(to + i / 2 * 512 + (i % 2 * 64 ^ turn),
                          Vector<float, 2>{{eight[2 * i], eight[2 * i + 1]}});
      isa::team_barrier(warp_ / 4, 4 * kWarpSize);
      WF_UNROLL
      for (int i = 0; i < 2; ++i) {
        const auto four = isa::load_shared<Vector<float, 4>>(from + i * 512);
        WF_UNROLL
        for (int j = 0; j < 4; ++j) eight[4 * i + j] = four[j];
      }
    }
    isa::warp_barrier();
  }

 private:
  static constexpr int kBoxesPerFeeder = kPhases / kFeederWarps;
  static constexpr int kOffsets = MnMajor ? 4 : 2;
  static constexpr int kPitch = RealignedSlot{MnMajor, Narrow}.pitch();
  static constexpr int kBoxBytes = RealignedSlot{MnMajor, Narrow}.box_bytes();

  WF_DEVICE static int head_start(int phase) {
    return RealignedSlot{MnMajor, Narrow}.head_start(phase);
  }

  // How many elements into a sector the stored rows of this phase start.
  WF_DEVICE static int lead_of(const HopperParams& p, int batch, int phase) {
    const MatrixStack& mma_a = p.matmul.mma_a;
    const int64_t stride = MnMajor ? mma_a.column_stride : mma_a.row_stride;
    return static_cast<int>((reinterpret_cast<uintptr_t>(mma_a.data) / 2 +
                             batch * mma_a.batch_stride + phase * stride) %
                            kPhases);
  }

  // A map's rows run on through all batches, so what follows the depth need not be zero.
  WF_DEVICE void clear_past_depth(Slice (&slices)[2]) const {
    const int mma_a = depth_left_ - isa::fresh_lane() % 4 * 2;
    WF_UNROLL
    for (int i = 0; i < 8; ++i)
      slices[i / 4][i % 4] &= mma_a > i / 2 * 8 + 1 ? ~0U : mma_a > i / 2 * 8 ? 0xFFFFU : 0U;
  }

  int warp_;
  int offsets_[kOffsets] = {};
  bool odd_[2] = {};
  int depth_left_ = 0;
};

}  // namespace wavefit
