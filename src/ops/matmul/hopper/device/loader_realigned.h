// Loads an mma_a whose stored rows start at any element. Rows 16 apart have the same offset in a
// sector, so each of the 16 alignment classes is a tensor that TMA can read, in slightly longer
// boxes. The consumers shift the rows into registers.
#pragma once

#include "ops/matmul/hopper/device/pipeline.h"

namespace wavefit {

template <class T, bool MnMajor, bool Narrow>
class RealignedLoaderA {
 public:
  static constexpr int kProducerWarps = 2;
  static constexpr int kStageKBlocks = RealignedStage{MnMajor, Narrow}.k_blocks();
  static constexpr bool kHasMap = false;
  using Params = RealignedParams;
  using Fragment = Words<4>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return kProducerWarps; }

  WF_DEVICE static void produce(const Params& p, int base, const GemmTile& first_tile, int thread) {
    if (thread < kAlignClasses) isa::prefetch_map(p.class_maps[thread]);
    const int first = isa::uniform(thread / kWarpSize) * kWarpBoxes;
    Pipeline pipeline = a_pipeline(p.shape, base);
    // A wide kernel's producers have no registers to spare for the first tile.
    for_each_work_tile(base, Narrow ? first_tile : GemmTile{}, [&](const GemmTile& tile) {
      const auto batch_start = static_cast<int>(tile.batch * p.matmul.mma_a.batch_stride);
      int starts[kWarpBoxes];
      WF_UNROLL
      for (int i = 0; i < kWarpBoxes; ++i)
        starts[i] =
            ((batch_start + misalign_of(p, 0, first + i)) & -kAlignClasses) - front_pad(first + i);
      const uint64_t policy = isa::cache_policy(p.shape.mma_a.read_once);
      const bool copies = isa::elected();
      WF_NO_UNROLL
      for (int k = tile.k_begin; k < tile.k_end;
           k += kStageKBlocks * HopperTile::kBlockK, pipeline.advance()) {
        const int element = MnMajor ? tile.row : k;
        const auto row =
            static_cast<int>(static_cast<unsigned>(MnMajor ? k : tile.row) / kAlignClasses);
        pipeline.wait_until_empty();
        if (copies && tile.rows > 0) {
          WF_UNROLL
          for (int i = 0; i < kWarpBoxes; ++i)
            isa::tma_load(pipeline.stage() + (first + i) * kBoxBytes, p.class_maps[first + i],
                          {starts[i] + element, row}, pipeline.full(), policy);
        }
        if (copies)
          isa::arrive_expecting(pipeline.full(), tile.rows > 0 ? kWarpBoxes * kBoxBytes : 0);
        isa::warp_barrier();
      }
    });
  }

  WF_DEVICE RealignedLoaderA(const HopperParams& /*p*/, int /*base*/, int warp) : warp_(warp) {}

  // Avoids bank conflicts. K-major, each half of a warp's rows comes from two classes eight apart,
  // both odd or both even, and reorder_rows undoes that. MN-major, a lane's two elements come from
  // two classes, whose front padding keeps the lanes apart.
  WF_DEVICE void start(const HopperParams& p, const GemmTile& tile) {
    const unsigned lane = isa::fresh_lane();
    WF_UNROLL
    for (int i = 0; i < kOffsets; ++i) {
      const int half = MnMajor ? i / 2 : static_cast<int>(lane / 4 % 2);
      const int align_class =
          8 * half + 2 * static_cast<int>(MnMajor ? lane % 4 : warp_ % 4U) + i % 2;
      const int misalign = misalign_of(p, tile.batch, align_class);
      const int element = MnMajor ? front_pad(align_class) + misalign + 16 * warp_ + lane / 4
                                  : misalign / 2 * 2 + lane % 4 * 2;
      const int row = MnMajor ? 0 : warp_ / 4 * 4 + static_cast<int>(lane / 8);
      offsets_[i] = isa::pinned(align_class * kBoxBytes + row * kPitch + 2 * element);
      if constexpr (!MnMajor) odd_[i] = isa::uniform(misalign % 2) != 0;
    }
    k_remaining_ = isa::uniform(tile.k_end - tile.k_begin);
  }

  WF_DEVICE void read(Fragment (&frags)[2], int stage, int k_block, int first_k_step) {
    WF_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int octet = 2 * first_k_step + i / 2;
      uint32_t& pair = frags[i / 4][i % 4];
      if constexpr (MnMajor) {
        const int address = stage + octet / 2 * kPitch + i % 2 * 16;
        const int* offsets = offsets_ + i / 2 % 2 * 2;
        pair = isa::permute_bytes(isa::load_shared<uint16_t>(address + offsets[0]),
                                  isa::load_shared<uint16_t>(address + offsets[1]), 0x5410);
      } else {
        const int address = stage + k_block * kBoxRowBytes + offsets_[i % 2] + octet * 16;
        pair = isa::load_shared<uint32_t>(address);
        if (odd_[i % 2])
          pair = isa::funnel_shift(pair, isa::load_shared<uint32_t>(address + 4), 16);
      }
    }
    if constexpr (!MnMajor) {
      if (k_remaining_ < 32) clear_past_k(frags);
      k_remaining_ -= 32;
    }
  }

  // Exchanges the warpgroup's accumulators, so that each warp has 16 neighbouring rows. `scratch`
  // is this warp's 1 KB, and the other warps' lie kStagingBytes apart.
  template <int MaxWidth>
    requires(!MnMajor)
  WF_DEVICE void reorder_rows(isa::WideAccumulators<MaxWidth>& acc, int columns,
                              int scratch) const {
    const int lane = isa::fresh_lane();
    const int own = warp_ % 4;
    const int to = scratch + (lane / 8 - own) * HopperShape::kStagingBytes +
                   ((8 * own + lane % 4) * 16 + lane / 4 % 2 * 8);
    const int turn = lane / 8 % 2 * 64;  // or two warps' places would share banks
    const int from = scratch + (16 * lane ^ own % 2 * 64);
    WF_UNROLL
    for (int first = 0; first < MaxWidth / 2; first += 8) {
      if (2 * first >= columns) break;
      float* eight = acc.values + first;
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
  static constexpr int kWarpBoxes = kAlignClasses / kProducerWarps;
  static constexpr int kOffsets = MnMajor ? 4 : 2;
  static constexpr int kPitch = RealignedStage{MnMajor, Narrow}.pitch();
  static constexpr int kBoxBytes = RealignedStage{MnMajor, Narrow}.box_bytes();

  WF_DEVICE static int front_pad(int align_class) {
    return RealignedStage{MnMajor, Narrow}.front_pad(align_class);
  }

  // How many elements into a sector the stored rows of this class start.
  WF_DEVICE static int misalign_of(const HopperParams& p, int batch, int align_class) {
    const MatrixStack& mma_a = p.matmul.mma_a;
    const int64_t stride = MnMajor ? mma_a.column_stride : mma_a.row_stride;
    return static_cast<int>((reinterpret_cast<uintptr_t>(mma_a.data) / 2 +
                             batch * mma_a.batch_stride + align_class * stride) %
                            kAlignClasses);
  }

  // A map's rows run through all batches, so what follows K need not be zero.
  WF_DEVICE void clear_past_k(Fragment (&frags)[2]) const {
    const int remaining = k_remaining_ - isa::fresh_lane() % 4 * 2;
    WF_UNROLL
    for (int i = 0; i < 8; ++i)
      frags[i / 4][i % 4] &= remaining > i / 2 * 8 + 1 ? ~0U : remaining > i / 2 * 8 ? 0xFFFFU : 0U;
  }

  int warp_;
  int offsets_[kOffsets] = {};
  bool odd_[2] = {};
  int k_remaining_ = 0;
};

}  // namespace wavefit
