// Operands that the copy engine brings and the tensor cores read where they land.
#pragma once

#include "formats/preshuffle.h"
#include "isa/wide_wgmma.h"
#include "ops/matmul/hopper/device/jobs.h"

namespace wavefit {

template <bool MnMajor>
inline constexpr int kSliceBytes = MnMajor ? 16 * kBoxRowBytes : 32;

// Describes the slices in an operand's slots. A box of cells has, for each piece of the depth, that
// piece of all its lines.
template <bool MnMajor>
class SliceMap {
 public:
  WF_DEVICE SliceMap(bool in_cells, int box_lines, int first_line) {
    const int piece_stride = box_lines * preshuffle::kPieceBytes;
    if (!MnMajor && in_cells) {
      first_ = isa::block_descriptor(first_line * preshuffle::kPieceBytes, piece_stride);
      slice_step_ = 2 * piece_stride / 16;
      line_step_ = preshuffle::kPieceBytes / 16;
    } else {
      first_ = isa::box_descriptor(first_line * kBoxRowBytes);
    }
  }

  // The same, with this slot at address 0.
  [[nodiscard]] WF_DEVICE SliceMap in_slot(int slot) const {
    SliceMap moved = *this;
    moved.first_ = isa::moved_descriptor(first_, slot, 0);
    return moved;
  }

  template <int Count>
  WF_DEVICE void read(isa::SharedOperand<MnMajor> (&slices)[Count], int slot, int first_slice,
                      int line = 0) const {
    WF_UNROLL
    for (int i = 0; i < Count; ++i)
      slices[i] = {
          isa::moved_descriptor(first_, slot, (first_slice + i) * slice_step_ + line * line_step_)};
  }

 private:
  uint64_t first_;  // in a slot at address 0
  int slice_step_ = kSliceBytes<MnMajor> / 16;
  int line_step_ = kBoxRowBytes / 16;
};

enum class Side : uint8_t { kLeft, kRight };

// The loop of the warp that fills one operand's ring.
template <Side Operand, bool MnMajor, bool MayBeCells = !MnMajor>
class BoxFeeder {
 public:
  WF_DEVICE static void run(const HopperParams& p, int base, const GemmTile& foreseen) {
    Ring ring = kLeft ? left_ring(p.shape, base) : right_ring(p.shape, base);
    if (kLeft && !MnMajor) fetch_early(p, foreseen);
    for_each_job(base, foreseen, [&](const GemmTile& tile) {
      if (is_shared(p)) {
        feed<true>(p, tile, ring);
      } else {
        feed<false>(p, tile, ring);
      }
    });
    if (is_shared(p)) ring.wait_until_all_empty();
  }

 private:
  static constexpr bool kLeft = Operand == Side::kLeft;
  static constexpr int kStepPieces = kBoxRowBytes / preshuffle::kPieceBytes;

  WF_DEVICE static bool is_shared(const HopperParams& p) { return !kLeft && p.shape.cluster > 1; }
  WF_DEVICE static const TensorMap& map_in(const OperandMaps& maps) {
    return kLeft ? maps.mma_a : maps.mma_b;
  }
  WF_DEVICE static int lines_of(const GemmTile& tile) { return kLeft ? tile.rows : tile.columns; }
  WF_DEVICE static const RingShape& shape_of(const HopperParams& p) {
    return kLeft ? p.shape.mma_a : p.shape.mma_b;
  }

  WF_DEVICE static bool is_in_cells(const HopperParams& p) {
    return MayBeCells && (kLeft ? p.a_encoding : p.b_encoding).preshuffled;
  }
  WF_DEVICE static int batch_of(const HopperParams& p, const GemmTile& tile) {
    const bool batched =
        p.list == nullptr && (kLeft ? p.matmul.mma_a : p.matmul.mma_b).batch_stride != 0;
    return batched ? tile.batch : 0;
  }

  // A preshuffled operand's map has cells for rows, and counts pieces of the depth as its batches.
  WF_DEVICE static int first_cell(const HopperParams& p, const GemmTile& tile) {
    const int lines = kLeft ? p.matmul.m : p.matmul.n;
    return static_cast<int>(batch_of(p, tile) * ceil_div<unsigned>(lines, preshuffle::kCellRows) +
                            (kLeft ? tile.row : tile.column) / preshuffle::kCellRows);
  }
  WF_DEVICE static int piece_at(const HopperParams& p, int k) {
    return (k >> p.shape.step_shift) * kStepPieces;
  }

  // Memory would stand idle while the kernel before ends and this one starts.
  WF_DEVICE static void fetch_early(const HopperParams& p, const GemmTile& tile) {
    if (p.shape.early_steps == 0 || !isa::elected()) return;
    const int steps = min(p.shape.early_steps, steps_of(p.shape, tile));
    WF_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const int k = tile.k_begin + (step << p.shape.step_shift);
      isa::tma_prefetch(p.maps.mma_a, is_in_cells(p)
                                          ? isa::TmaCoords{0, first_cell(p, tile), piece_at(p, k)}
                                          : isa::TmaCoords{k, tile.row, batch_of(p, tile)});
    }
  }

  // The workgroups of a cluster take the boxes in turn, and each box goes to both. Every
  // instruction between a slot's release and its copy shortens the time that the copy may take.
  //
  // Along a ragged depth, the map's batches start one row apart. A group's last box starts above
  // its batch's first row, so zeros come first and the next group's rows never do.
  template <bool Shared>
  WF_DEVICE static void feed(const HopperParams& p, const GemmTile& tile, Ring& ring) {
    constexpr int kTurns = Shared ? 2 : 1;
    constexpr int kMostBoxes =
        MnMajor ? (kLeft ? HopperTile::kRows : HopperTile::kWide) / HopperTile::kBoxLines / kTurns
                : 1;
    const bool fitted = !kLeft && !MnMajor && p.shape.mma_b.box_lines == RingShape::kFitted;
    const int widths = ceil_div<unsigned>(tile.columns, HopperTile::kWidthStep);
    const TensorMap& map = fitted ? p.fitted_maps[widths - 1]
                                  : map_in(p.list == nullptr ? p.maps : p.listed_maps[tile.batch]);
    if (p.list != nullptr) isa::acquire_map(map);
    // A box of cells has half the depth and not half the lines, but takes the same room.
    const bool in_cells = is_in_cells(p);
    const int box_lines = MnMajor              ? HopperTile::kBoxLines
                          : Shared && in_cells ? shape_of(p).box_lines / kTurns
                          : fitted             ? widths * HopperTile::kWidthStep / kTurns
                                               : shape_of(p).box_lines;
    const int lines =
        MnMajor ? round_up<unsigned>(lines_of(tile), HopperTile::kBoxLines)
                : (lines_of(tile) > 0 ? box_lines : 0) +
                      (Shared && (in_cells || lines_of(tile) > box_lines) ? box_lines : 0);
    const int first_line = Shared ? cluster_rank(p.shape) * box_lines : 0;
    const int origin = (kLeft ? tile.row : tile.column) + first_line;
    const bool ragged = MnMajor && p.matmul.ragged == Ragged::kK;
    const int batch = batch_of(p, tile);
    const uint64_t policy = isa::cache_policy(shape_of(p).read_once);
    const bool copies = isa::elected();

    const int cell = in_cells ? first_cell(p, tile) : 0;
    const int first_piece = Shared ? cluster_rank(p.shape) * kStepPieces / kTurns : 0;
    const int step_depth = 1 << p.shape.step_shift;
    // The next kernel takes about as long to start as this one's last steps take to arrive.
    const int last_k = tile.k_begin + max(steps_of(p.shape, tile) - 3, 0) * step_depth;

    WF_NO_UNROLL
    for (int k = tile.k_begin; k < tile.k_end; k += step_depth, ring.advance()) {
      isa::TmaCoords corner = {k, origin, batch};
      if (in_cells) corner = {0, cell, piece_at(p, k) + first_piece};
      if (MnMajor)
        corner = {origin, ragged ? min(tile.k_end - k - HopperTile::kDepth, 0) : k,
                  ragged ? k : batch};
      if (kLeft && !MnMajor && k == last_k && p.shape.early_steps > 0) isa::let_next_kernel_start();
      int address = ring.slot() + first_line * kBoxRowBytes;
      ring.wait_until_empty();
      WF_UNROLL
      for (int i = 0; i < kMostBoxes; ++i) {
        if (!copies || first_line + i * kTurns * box_lines >= lines) break;
        if constexpr (Shared) {
          isa::tma_load_multicast(address, map, corner, ring.full(), policy);
        } else {
          isa::tma_load(address, map, corner, ring.full(), policy);
        }
        address += kTurns * box_lines * kBoxRowBytes;
        corner.element += kTurns * box_lines;
      }
      if (copies) isa::arrive_expecting(ring.full(), lines * kBoxRowBytes);
      isa::warp_barrier();
    }
  }
};

}  // namespace wavefit
