// One warp runs the tile scheduler, and hands its tiles to all the others through a queue.
#pragma once

#include "ops/matmul/common/device/dense_scheduler.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/common/device/group_scheduler.h"
#include "ops/matmul/hopper/device/dealer.h"
#include "ops/matmul/hopper/device/ring.h"
#include "ops/matmul/hopper/params.h"

namespace wavefit {

// How a tile's sums leave. 16-bit results are rounded first, unless a matrix is added to them.
enum class StorePath : uint8_t {
  kRoundedVectors,
  kStreamedVectors,
  kShiftedVectors,
  kRoundedElements,
  kExact,
  kPartial
};

WF_DEVICE StorePath path_for(const HopperShape& shape, const GemmTile& tile,
                             const OutputTile& output) {
  if (tile.partial != GemmTile::kWhole) return StorePath::kPartial;
  const bool full_bias =
      output.bias.data != nullptr && output.bias.outer_stride != 0 && output.bias.inner_stride != 0;
  if (output.out.type == FloatType::kFp32 || !output.epilogue.adds_only_bias() || full_bias)
    return StorePath::kExact;
  if (output.inner % 8 == 0 && output.out.has_vectors(16))
    return shape.streams_out ? StorePath::kStreamedVectors : StorePath::kRoundedVectors;
  // Columns take all the consumers to shift, and a join leaves only some of them.
  const bool shifts =
      !shape.narrow && output.out.inner_stride == 2 && (output.row_major || !shape.joins);
  return shifts ? StorePath::kShiftedVectors : StorePath::kRoundedElements;
}

// A workgroup's share of a tile. It may have no rows. One with no columns ends the queue.
struct Job {
  GemmTile tile;
  StorePath path;
  OutputTile output;

  [[nodiscard]] WF_DEVICE static const Job& at(int address) {
    return isa::shared_object<Job>(address);
  }
};
static_assert(sizeof(Job) <= HopperShape::kQueueSlotBytes);

WF_DEVICE int steps_of(const HopperShape& shape, const GemmTile& tile) {
  return (tile.k_end - tile.k_begin + (1 << shape.step_shift) - 1) >> shape.step_shift;
}

WF_DEVICE int cluster_rank(const HopperShape& shape) {
  return isa::workgroup_x() & (shape.cluster - 1);
}

WF_DEVICE Ring job_queue(int base) {
  return {base + HopperShape::kQueueBarriers, base + HopperShape::kQueue, HopperShape::kQueueSlots,
          HopperShape::kQueueSlotBytes};
}

WF_DEVICE int worker_index(const HopperParams& p) {
  if (p.shape.joins) return isa::rank_in_cluster() * p.schedule.split_tiles + isa::cluster_index();
  return isa::workgroup_x() >> (p.shape.cluster - 1);
}

WF_DEVICE GemmTile own_share(const HopperShape& shape, GemmTile tile) {
  const int skipped = cluster_rank(shape) * HopperTile::kRows;
  tile.row += skipped;
  tile.rows = clamp(tile.rows - skipped, 0, HopperTile::kRows);
  return tile;
}

// The tile that the first job will have, or one with no columns if that depends on device memory.
// Feeders work it out while the barriers are being made, and so start a microsecond sooner.
WF_DEVICE GemmTile foreseen_tile(const HopperParams& p) {
  return is_dense(p) ? own_share(p.shape, dense_tile(p, worker_index(p))) : GemmTile{};
}

// A feeder warp's loop.
template <class Feed>
WF_DEVICE void for_each_job(int base, GemmTile tile, const Feed& feed) {
  isa::wait_for_earlier_kernels();
  WF_NO_UNROLL
  for (Ring queue = job_queue(base);; queue.advance(), tile.columns = 0) {
    if (tile.columns == 0) {
      queue.wait_until_full();
      tile = Job::at(queue.slot()).tile;
      if (tile.columns == 0) return;
    }
    feed(tile);
    release(queue.empty());
  }
}

class JobWriter {
 public:
  WF_DEVICE static void run(const HopperParams& p, int base) {
    Ring queue = job_queue(base);
    const int worker = worker_index(p);
    const int workers = isa::grid_x() >> (p.shape.cluster - 1);
    if (is_dense(p)) {
      WF_NO_UNROLL
      for (int piece = worker; piece < p.schedule.work_tiles(); piece += workers) {
        GemmTile tile = dense_tile(p, piece);
        if (p.shape.joins)
          tile.partial = GemmTile::kWhole;  // as it is by the time that it is stored
        write(p, queue, tile);
      }
    } else {
      const int group = isa::thread_x() % kWarpSize * kWarpSize;
      if (p.list == nullptr && group < p.matmul.batches) isa::prefetch_line(p.matmul.ends + group);
      isa::wait_for_earlier_kernels();
      if (has_bad_offsets(p.matmul)) {
        fill_with_nan(isa::opaque_reference(p.matmul), isa::fresh_lane(), kWarpSize);
      } else {
        write_groups(p, queue, worker, workers);
      }
    }
    queue.wait_until_empty();
    if (isa::elected()) {
      isa::shared_object<Job>(queue.slot()).tile.columns = 0;
      isa::arrive(queue.full());
    }
  }

 private:
  WF_DEVICE static void write_groups(const HopperParams& p, Ring& queue, int worker, int workers) {
    GroupScheduler<true> groups;
    Group group;
    Dealer dealer;
    int index = p.shape.balances ? 0 : worker;
    int stride = 2 * (workers - worker) - 1;
    WF_NO_UNROLL
    while (groups.find(p, index, group)) {
      int own = index;
      if (p.shape.balances) {
        own = dealer.deal(index, group.end_tile(), cost_of(p.shape, group), worker, workers);
      } else {
        // Back and forth, so that no worker keeps getting the same part of each round.
        index += stride;
        stride = 2 * workers - stride;
      }
      if (own != Dealer::kNone) write(p, queue, group.tile(own, p.schedule.raster_group));
    }
  }

  // A step costs more than its columns, and a column's stores cost about six steps of it.
  WF_DEVICE static int cost_of(const HopperShape& shape, const Group& group) {
    const int steps = min(steps_of(shape, group.whole), 1 << 16);
    const int width = min(group.tile_n, group.whole.columns);
    return steps * (width + 100) + 6 * width;
  }

  WF_DEVICE static void write(const HopperParams& p, Ring& queue, const GemmTile& tile) {
    queue.wait_until_empty();
    if (isa::elected()) {
      Job& job = isa::shared_object<Job>(queue.slot());
      job.tile = own_share(p.shape, tile);
      // Not matmul_of, whose copy would take more registers than this warp has.
      const OutputTile output =
          (p.list == nullptr ? output_of(p, p.matmul, tile)
                             : output_of(p, p.list[tile.batch], tile))
              .rows(cluster_rank(p.shape) * HopperTile::kRows, HopperTile::kRows);
      job.output = output;
      job.path = path_for(p.shape, tile, output);
      isa::arrive(queue.full());
    }
    isa::warp_barrier();
    queue.advance();
  }
};

}  // namespace wavefit
