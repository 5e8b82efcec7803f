// Where a workgroup of the small kernel is, and the warp that fills its stages.
#pragma once

#include "formats/preshuffle.h"
#include "ops/matmul/common/device/tile.h"
#include "ops/matmul/hopper/device/pipeline.h"
#include "ops/matmul/hopper_small/params.h"

namespace wavefit {

struct ClusterCoords {
  int m;
  int n;

  WF_DEVICE static ClusterCoords of(const SmallShape& shape, unsigned rank) {
    const auto n = static_cast<int>(rank / shape.cluster_m);
    return {static_cast<int>(rank) - n * shape.cluster_m, n};
  }
};

WF_DEVICE GemmTile small_tile(const SmallParams& p, ClusterCoords own) {
  const GemmSchedule& schedule = p.schedule;
  const auto index = static_cast<unsigned>(isa::cluster_index());
  const unsigned batch = index / (schedule.tiles_m * schedule.tiles_n);
  const TileCoords coords = rasterize(index - batch * schedule.tiles_m * schedule.tiles_n,
                                      schedule.tiles_m, schedule.tiles_n, schedule.raster_group);
  const int row = (coords.m * p.shape.cluster_m + own.m) * schedule.tile_m;
  const int column = (coords.n * p.shape.cluster_n + own.n) * schedule.tile_n;
  return {.batch = static_cast<int>(batch),
          .row = row,
          .column = column,
          .rows = min(p.matmul.m - row, schedule.tile_m),
          .columns = min(p.matmul.n - column, schedule.tile_n),
          .k_begin = 0,
          .k_end = p.matmul.k,
          .partial = GemmTile::kWhole,
          .biased = true};
}

// One pipeline has both operands.
WF_DEVICE Pipeline small_pipeline(const SmallShape& shape, int base) {
  return {base + SmallShape::kBarriers, base + SmallShape::kStages, shape.stages,
          shape.stage_bytes()};
}

// The workgroups that share an operand's tile take its K blocks in turn, and multicast each.
template <MmaOperand Operand, bool MnMajor, bool MayBeCells>
class SharedTileLoader {
 public:
  WF_DEVICE SharedTileLoader(const SmallParams& p, const GemmTile& tile, ClusterCoords own)
      : map_(kIsA ? p.a_map : p.b_map),
        operand_(kIsA ? p.shape.mma_a : p.shape.mma_b),
        sharers_(kIsA ? p.shape.cluster_n : p.shape.cluster_m),
        turn_(kIsA ? own.n : own.m),
        k_step_(sharers_ * p.shape.block_k) {
    for (int i = 0; i < sharers_; ++i)
      ranks_ |= 1 << (kIsA ? own.m + i * p.shape.cluster_m : own.n * p.shape.cluster_m + i);
    const int row = kIsA ? tile.row : tile.column;
    const int batch = (kIsA ? p.matmul.mma_a : p.matmul.mma_b).batch_stride != 0 ? tile.batch : 0;
    const int k = turn_ * p.shape.block_k;
    coords_ = MnMajor ? isa::TmaCoords{row, k, batch} : isa::TmaCoords{k, row, batch};
    in_cells_ = MayBeCells && (kIsA ? p.a_encoding : p.b_encoding).preshuffled;
    if (in_cells_) coords_ = cell_coords(kIsA ? p.matmul.m : p.matmul.n, batch, row, k);
  }

  // Moves on by one K block. If that is this workgroup's turn, calls visit(offset, box) for each
  // box.
  template <class Visit>
  WF_DEVICE void next(const Visit& visit) {
    if (turn_-- > 0) return;
    turn_ = sharers_ - 1;
    isa::TmaCoords box = coords_;
    WF_NO_UNROLL
    for (int i = 0; i < (MnMajor ? operand_.boxes : 1); ++i) {
      visit(i * operand_.box_bytes(), box);
      box.element += operand_.row_bytes / 2;
    }
    if (MayBeCells && in_cells_) {
      coords_.batch += k_step_ / preshuffle::kVectorBytes;
    } else {
      (MnMajor ? coords_.row : coords_.element) += k_step_;
    }
  }

  WF_DEVICE void prefetch_next() {
    next([&](int, isa::TmaCoords box) { isa::tma_prefetch(map_, box); });
  }

  WF_DEVICE void load_next(int address, int barrier) {
    next([&](int offset, isa::TmaCoords box) {
      if (sharers_ == 1) return isa::tma_load(address + offset, map_, box, barrier);
      isa::tma_load_multicast(address + offset, map_, box, barrier, isa::cache_policy(false),
                              ranks_);
    });
  }

 private:
  static constexpr bool kIsA = Operand == MmaOperand::kA;

  const TensorMap& map_;
  const SmallOperand& operand_;
  int sharers_;
  int turn_;  // K blocks until this workgroup's
  int k_step_;
  uint16_t ranks_ = 0;
  bool in_cells_;
  isa::TmaCoords coords_;
};

template <SmallVariant V>
class SmallProducer {
 public:
  WF_DEVICE SmallProducer(const SmallParams& p, const GemmTile& tile, ClusterCoords own)
      : shape_(p.shape), mma_a_(p, tile, own), mma_b_(p, tile, own) {}

  // Memory would otherwise be idle while the previous kernel ends and this one starts.
  WF_DEVICE void prefetch() const {
    SmallProducer ahead = *this;
    WF_NO_UNROLL
    for (int k_block = 0; k_block < shape_.pdl_k_blocks; ++k_block) {
      ahead.mma_a_.prefetch_next();
      ahead.mma_b_.prefetch_next();
    }
  }

  // One thread calls this.
  WF_DEVICE void load(Pipeline pipeline, int k) {
    WF_NO_UNROLL
    for (; k > 0; k -= shape_.block_k, pipeline.advance()) {
      pipeline.wait_until_empty();
      mma_a_.load_next(pipeline.stage(), pipeline.full());
      mma_b_.load_next(pipeline.stage() + shape_.mma_a.room(), pipeline.full());
      isa::arrive_expecting(pipeline.full(), shape_.mma_a.bytes + shape_.mma_b.bytes);
    }
  }

 private:
  static constexpr bool kIsEightBit = size_of(V.mma_a) == 1;

  const SmallShape& shape_;
  SharedTileLoader<MmaOperand::kA, V.a_mn_major, kIsEightBit> mma_a_;
  SharedTileLoader<MmaOperand::kB, V.b_mn_major, kIsEightBit> mma_b_;
};

}  // namespace wavefit
