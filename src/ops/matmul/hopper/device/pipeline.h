// What the warps of kernel.h share: the pipelines of stages, the queue of work tiles, and the TMA
// loads that fill the stages.
#pragma once

#include "formats/preshuffle.h"
#include "isa/wide_wgmma.h"
#include "ops/common/device/pipeline_state.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/hopper/params.h"

namespace wavefit {

// ---- Pipelines ----

// One thread's position in a circular buffer of stages, which producers fill and consumers empty.
// Each stage has a "full" and an "empty" barrier.
class Pipeline {
 public:
  WF_DEVICE Pipeline(int barriers, int data, int stages, int stage_bytes)
      : barriers_(barriers), data_(data), stages_(stages), stage_bytes_(stage_bytes) {}

  // A warp initialises one barrier at a time, so one thread of each consumer warp takes a share.
  template <class Init>
  WF_DEVICE void for_share_of_stages(int warp, const Init& init) const {
    WF_NO_UNROLL
    for (int stage = warp; stage < stages_; stage += HopperTile::kConsumerWarps)
      init(barriers_ + 16 * stage);
  }

  WF_DEVICE void init(int warp, int producers, int consumers) const {
    for_share_of_stages(warp, [&](int full) {
      isa::init_barrier(full, producers);
      isa::init_barrier(full + 8, consumers);
    });
  }

  [[nodiscard]] WF_DEVICE int stage() const { return data_ + state_.stage * stage_bytes_; }
  [[nodiscard]] WF_DEVICE int full() const { return barriers_ + 16 * state_.stage; }
  [[nodiscard]] WF_DEVICE int empty() const { return full() + 8; }
  [[nodiscard]] WF_DEVICE int parity() const { return state_.parity; }

  [[nodiscard]] WF_DEVICE bool is_full() const {
    return isa::phase_has_ended(full(), state_.parity);
  }
  WF_DEVICE void wait_until_full() const { isa::wait_for_phase(full(), state_.parity); }
  WF_DEVICE void wait_until_empty() const { isa::wait_for_phase(empty(), state_.parity ^ 1); }

  // The same position, in a pipeline of one or two stages that moves in step with this one.
  [[nodiscard]] WF_DEVICE Pipeline in_step(int barriers, int data, int stages,
                                           int stage_bytes) const {
    Pipeline other(barriers, data, stages, stage_bytes);
    other.state_ = {state_.stage & (stages - 1), state_.stage >> (stages - 1) & 1};
    return other;
  }

  WF_DEVICE void advance() { state_.advance(stages_); }

  // Another workgroup's consumers arrive at these barriers, so this one must outlast them.
  WF_DEVICE void wait_until_all_empty() {
    WF_NO_UNROLL
    for (int i = 0; i < stages_; ++i, advance()) wait_until_empty();
  }

 private:
  int barriers_;
  int data_;
  int stages_;
  int stage_bytes_;
  PipelineState state_;
};

WF_DEVICE Pipeline a_pipeline(const HopperShape& shape, int base) {
  return {base + HopperShape::kBarriersA, base + HopperShape::kSmemA, shape.mma_a.stages,
          shape.mma_a.stage_bytes};
}

WF_DEVICE Pipeline b_pipeline(const HopperShape& shape, int base) {
  return {base + HopperShape::kBarriersB, base + shape.smem_b(), shape.mma_b.stages,
          shape.mma_b.stage_bytes};
}

// Arrives once for a whole warp.
WF_DEVICE void release(int empty_barrier) {
  isa::warp_barrier();
  if (isa::thread_x() % kWarpSize == 0) isa::arrive(empty_barrier);
}

// The "empty" barriers of the stages that the tensor cores may still be reading.
struct HeldStages {
  int mma_a = 0;
  int mma_b = 0;
  int lane;
  int first_rank;  // of the workgroups that load this stage of mma_b
  unsigned cluster_size;

  // Lane r signals to workgroup r.
  WF_DEVICE void release(bool a_too) const {
    if (a_too && lane == 0) isa::arrive(mma_a);
    if (static_cast<unsigned>(lane - first_rank) < cluster_size) isa::arrive_at(lane, mma_b);
  }
};

// ---- The work queue ----

// How a tile is stored: see epilogue.h.
enum class StorePath : uint8_t {
  kRoundedVectors,
  kStreamingVectors,
  kShiftedVectors,
  kRoundedElements,
  kAccumulatedVectors,
  kGate,
  kGatedVectors,
  kInterleavedVectors,
  kExact,
  kPartial
};

// A workgroup's share of a tile. It may have no rows. One with no columns ends the queue.
struct WorkTile {
  GemmTile tile;
  StorePath path;
  OutputTile output;
  Activation activation;  // these two are for a gated kernel
  char* gates;

  // Or else the store reads it itself.
  [[nodiscard]] WF_DEVICE bool has_staged_bias() const {
    return output.bias.data != nullptr && path != StorePath::kExact && tile.rows > 0;
  }

  [[nodiscard]] WF_DEVICE static const WorkTile& at(int address) {
    return isa::shared_object<WorkTile>(address);
  }
};
static_assert(sizeof(WorkTile) <= HopperShape::kQueueStageBytes);

WF_DEVICE int k_blocks_of(const HopperShape& shape, const GemmTile& tile) {
  return (tile.k_end - tile.k_begin + (1 << shape.k_shift) - 1) >> shape.k_shift;
}

WF_DEVICE int cluster_rank(const HopperShape& shape) {
  return isa::workgroup_x() & (shape.cluster - 1);
}

WF_DEVICE Pipeline work_queue(int base) {
  return {base + HopperShape::kQueueBarriers, base + HopperShape::kQueue, HopperShape::kQueueStages,
          HopperShape::kQueueStageBytes};
}

// The scheduler warp fills a stage of it for each work tile, if the GEMM has any addends.
WF_DEVICE Pipeline addend_pipeline(const HopperShape& shape, int base, const Pipeline& queue) {
  static_assert(HopperShape::kMaxAddendStages == 2 && HopperShape::kQueueStages % 4 == 0);
  return queue.in_step(base + HopperShape::kAddendBarriers, base + shape.addends(),
                       shape.addend_stages(), shape.addend_bytes);
}

WF_DEVICE bool has_addends(const HopperParams& p) {
  return p.shape.has_row_scales() || p.matmul.bias.data != nullptr || p.list != nullptr;
}

// A producer warp's loop.
template <class LoadTile>
WF_DEVICE void for_each_work_tile(int base, GemmTile tile, const LoadTile& load_tile) {
  isa::pdl_wait();
  WF_NO_UNROLL
  for (Pipeline queue = work_queue(base);; queue.advance(), tile.columns = 0) {
    if (tile.columns == 0) {
      queue.wait_until_full();
      tile = WorkTile::at(queue.stage()).tile;
      if (tile.columns == 0) return;
    }
    load_tile(tile);
    release(queue.empty());
  }
}

// ---- TMA loads ----

template <bool MnMajor>
inline constexpr int kKStepBytes = MnMajor ? 16 * kBoxRowBytes : 32;

// Makes the wgmma descriptor of each MMA K step in a stage. A preshuffled (`in_cells`) stage holds
// the first 16 bytes of all its rows, then the next 16, and so on.
template <bool MnMajor>
class SmemDesc {
 public:
  WF_DEVICE SmemDesc(bool in_cells, int box_rows, int first_row) {
    const int vector_stride = box_rows * preshuffle::kVectorBytes;
    if (!MnMajor && in_cells) {
      first_ = isa::block_descriptor(first_row * preshuffle::kVectorBytes, vector_stride);
      k_step_stride_ = 2 * vector_stride / 16;
      row_stride_ = preshuffle::kVectorBytes / 16;
    } else {
      first_ = isa::box_descriptor(first_row * kBoxRowBytes);
    }
  }

  // The same descriptors, relative to this stage.
  [[nodiscard]] WF_DEVICE SmemDesc in_stage(int stage) const {
    SmemDesc moved = *this;
    moved.first_ = isa::moved_descriptor(first_, stage, 0);
    return moved;
  }

  template <int Count>
  WF_DEVICE void read(isa::SharedOperand<MnMajor> (&frags)[Count], int stage, int first_k_step,
                      int row = 0) const {
    WF_UNROLL
    for (int i = 0; i < Count; ++i)
      frags[i] = {isa::moved_descriptor(first_, stage,
                                        (first_k_step + i) * k_step_stride_ + row * row_stride_)};
  }

 private:
  uint64_t first_;  // for a stage at address 0
  int k_step_stride_ = kKStepBytes<MnMajor> / 16;
  int row_stride_ = kBoxRowBytes / 16;
};

enum class MmaOperand : uint8_t { kA, kB };

// The warp that fills one operand's pipeline by TMA.
template <MmaOperand Operand, bool MnMajor, bool MayBeCells = !MnMajor>
class TmaProducer {
 public:
  WF_DEVICE static void run(const HopperParams& p, int base, const GemmTile& first_tile) {
    Pipeline pipeline = kIsA ? a_pipeline(p.shape, base) : b_pipeline(p.shape, base);
    if (kIsA && !MnMajor) prefetch_for_pdl(p, first_tile);
    for_each_work_tile(base, first_tile, [&](const GemmTile& tile) {
      const int near_end = base + HopperShape::kNearTileEnd;
      if (is_multicast(p)) {
        load_tile<true>(p, tile, pipeline, near_end);
      } else {
        load_tile<false>(p, tile, pipeline, near_end);
      }
    });
    if (is_multicast(p)) pipeline.wait_until_all_empty();
  }

 private:
  static constexpr bool kIsA = Operand == MmaOperand::kA;
  static constexpr int kBlockVectors = kBoxRowBytes / preshuffle::kVectorBytes;

  WF_DEVICE static bool is_multicast(const HopperParams& p) { return !kIsA && p.shape.cluster > 1; }
  WF_DEVICE static const TensorMap& map_in(const OperandMaps& maps) {
    return kIsA ? maps.mma_a : maps.mma_b;
  }
  WF_DEVICE static int rows_of(const GemmTile& tile) { return kIsA ? tile.rows : tile.columns; }
  WF_DEVICE static const PipelineShape& shape_of(const HopperParams& p) {
    return kIsA ? p.shape.mma_a : p.shape.mma_b;
  }

  WF_DEVICE static bool is_in_cells(const HopperParams& p) {
    return MayBeCells && (kIsA ? p.a_encoding : p.b_encoding).preshuffled;
  }
  WF_DEVICE static int batch_of(const HopperParams& p, const GemmTile& tile) {
    const bool batched =
        p.list == nullptr && (kIsA ? p.matmul.mma_a : p.matmul.mma_b).batch_stride != 0;
    return batched ? tile.batch : 0;
  }

  // A preshuffled operand's map has cells for rows, and 16-byte vectors along K for batches.
  WF_DEVICE static int first_cell(const HopperParams& p, const GemmTile& tile) {
    const int rows = kIsA ? p.matmul.m : p.matmul.n;
    return static_cast<int>(batch_of(p, tile) * ceil_div<unsigned>(rows, preshuffle::kCellRows) +
                            (kIsA ? tile.row : tile.column) / preshuffle::kCellRows);
  }
  WF_DEVICE static int vector_at(const HopperParams& p, int k) {
    return (k >> p.shape.k_shift) * kBlockVectors;
  }

  // Memory would otherwise be idle while the previous kernel ends and this one starts.
  WF_DEVICE static void prefetch_for_pdl(const HopperParams& p, const GemmTile& tile) {
    if (p.shape.pdl_k_blocks == 0 || !isa::elected()) return;
    const int k_blocks = min(p.shape.pdl_k_blocks, k_blocks_of(p.shape, tile));
    WF_NO_UNROLL
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      const int k = tile.k_begin + (k_block << p.shape.k_shift);
      isa::tma_prefetch(p.maps.mma_a, is_in_cells(p)
                                          ? isa::TmaCoords{0, first_cell(p, tile), vector_at(p, k)}
                                          : isa::TmaCoords{k, tile.row, batch_of(p, tile)});
    }
  }

  // The workgroups of a cluster take the boxes in turn, and multicast each. Any instruction between
  // a stage's release and its copy delays the copy.
  //
  // For ragged K, the map's batches start one row apart. A group's last box starts above its
  // batch's first row, so TMA pads it with zeros and never reads the next group.
  template <bool Multicast>
  WF_DEVICE static void load_tile(const HopperParams& p, const GemmTile& tile, Pipeline& pipeline,
                                  int near_end) {
    constexpr int kTurns = Multicast ? 2 : 1;
    constexpr int kMaxBoxes =
        MnMajor ? (kIsA ? HopperTile::kBlockM : HopperTile::kWide) / HopperTile::kMnBoxRows / kTurns
                : 1;
    const bool per_width = !kIsA && !MnMajor && p.shape.mma_b.box_rows == PipelineShape::kPerWidth;
    const int widths = ceil_div<unsigned>(tile.columns, HopperTile::kWidthStep);
    const TensorMap& map = per_width
                               ? p.width_maps[widths - 1]
                               : map_in(p.list == nullptr ? p.maps : p.listed_maps[tile.batch]);
    if (p.list != nullptr) isa::acquire_map(map);
    // A multicast box of cells has half of K, not half the rows, but takes the same room.
    const bool in_cells = is_in_cells(p);
    const int box_rows = MnMajor                 ? HopperTile::kMnBoxRows
                         : Multicast && in_cells ? shape_of(p).box_rows / kTurns
                         : per_width             ? widths * HopperTile::kWidthStep / kTurns
                                                 : shape_of(p).box_rows;
    const int rows = MnMajor
                         ? round_up<unsigned>(rows_of(tile), HopperTile::kMnBoxRows)
                         : (rows_of(tile) > 0 ? box_rows : 0) +
                               (Multicast && (in_cells || rows_of(tile) > box_rows) ? box_rows : 0);
    const int first_row = Multicast ? cluster_rank(p.shape) * box_rows : 0;
    const int origin = (kIsA ? tile.row : tile.column) + first_row;
    const bool ragged = MnMajor && p.matmul.ragged == Ragged::kK;
    const int batch = batch_of(p, tile);
    const uint64_t policy = isa::cache_policy(shape_of(p).read_once);
    const bool copies = isa::elected();

    const int cell = in_cells ? first_cell(p, tile) : 0;
    const int first_vector = Multicast ? cluster_rank(p.shape) * kBlockVectors / kTurns : 0;
    const int block_k = 1 << p.shape.k_shift;
    // The next kernel takes about as long to start, and the next work tile to be found, as the last
    // K blocks take to arrive.
    const int last_k = tile.k_begin + max(k_blocks_of(p.shape, tile) - (kIsA ? 3 : 8), 0) * block_k;
    if (!kIsA && copies && tile.k_begin == tile.k_end) isa::arrive(near_end);

    WF_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += block_k, pipeline.advance()) {
      isa::TmaCoords coords = {k, origin, batch};
      if (in_cells) coords = {0, cell, vector_at(p, k) + first_vector};
      if (MnMajor)
        coords = {origin, ragged ? min(tile.k_end - k - HopperTile::kBlockK, 0) : k,
                  ragged ? k : batch};
      if (kIsA && !MnMajor && k == last_k && p.shape.pdl_k_blocks > 0) isa::pdl_launch_dependents();
      if (!kIsA && copies && k == last_k) isa::arrive(near_end);
      int address = pipeline.stage() + first_row * kBoxRowBytes;
      pipeline.wait_until_empty();
      WF_UNROLL
      for (int i = 0; i < kMaxBoxes; ++i) {
        if (!copies || first_row + i * kTurns * box_rows >= rows) break;
        if constexpr (Multicast) {
          isa::tma_load_multicast(address, map, coords, pipeline.full(), policy);
        } else {
          isa::tma_load(address, map, coords, pipeline.full(), policy);
        }
        address += kTurns * box_rows * kBoxRowBytes;
        coords.element += kTurns * box_rows;
      }
      if (copies) isa::arrive_expecting(pipeline.full(), rows * kBoxRowBytes);
      isa::warp_barrier();
    }
  }
};

// A loader of A has a producer side (Params, kProducerWarps, kStageKBlocks, kHasMap, arrivals,
// produce) and a consumer side (start, read), which gives a Fragment for each MMA K step of 32
// bytes. One that permutes rows among warps also has reorder_rows, and one that scales them has
// rescale. This one takes an aligned or preshuffled operand, which wgmma reads from shared memory.
template <class T, bool MnMajor, bool Narrow>
class TmaLoaderA {
 public:
  static constexpr int kProducerWarps = 1;
  static constexpr int kStageKBlocks = 1;
  static constexpr bool kHasMap = true;
  using Params = HopperParams;
  using Fragment = isa::SharedOperand<MnMajor>;

  WF_DEVICE static int arrivals(const HopperParams& /*p*/) { return 1; }

  WF_DEVICE static void produce(const HopperParams& p, int base, const GemmTile& first_tile,
                                int /*thread*/) {
    TmaProducer<MmaOperand::kA, MnMajor>::run(p, base, first_tile);
  }

  WF_DEVICE TmaLoaderA(const HopperParams& p, int /*base*/, int warp)
      : desc_(p.a_encoding.preshuffled, HopperTile::kBlockM, warp / 4 * 64) {}

  [[nodiscard]] WF_DEVICE const SmemDesc<MnMajor>& descriptors() const { return desc_; }

  WF_DEVICE void start(const HopperParams& /*p*/, const GemmTile& /*tile*/) {}

  template <int Count>
  WF_DEVICE void read(Fragment (&frags)[Count], int stage, int /*k_block*/,
                      int /*first_k_step*/) const {
    desc_.read(frags, stage, 0);
  }

 private:
  SmemDesc<MnMajor> desc_;
};

}  // namespace wavefit
