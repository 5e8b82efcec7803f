// Operands that the copy engine brings and the tensor cores read where they land.
#pragma once

#include "isa/wide_wgmma.h"
#include "kernels/gemm/hopper/jobs.h"
#include "layout/preshuffle.h"

namespace wavefit {

template <bool ByLines>
inline constexpr int kSliceBytes = ByLines ? 16 * kBoxRowBytes : 32;

// Describes slices of the boxes at `address`, from slice `first` on.
template <bool ByLines, int Count>
WF_DEVICE void describe_slices(isa::SharedSlice<ByLines> (&slices)[Count], int address, int first) {
  WF_UNROLL
  for (int i = 0; i < Count; ++i)
    slices[i] = {isa::box_descriptor(address, (first + i) * kSliceBytes<ByLines>)};
}

enum class Side : uint8_t { kLeft, kRight };

// The loop of the warp that fills one operand's ring.
template <Side Operand, bool ByLines>
class BoxFeeder {
 public:
  WF_DEVICE static void run(const HopperParams& p, int base, const GemmTile& foreseen) {
    Ring ring = kLeft ? left_ring(p.shape, base) : right_ring(p.shape, base);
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

  WF_DEVICE static bool is_shared(const HopperParams& p) { return !kLeft && p.shape.cluster > 1; }
  WF_DEVICE static const TensorMap& map_in(const OperandMaps& maps) {
    return kLeft ? maps.left : maps.right;
  }
  WF_DEVICE static int lines_of(const GemmTile& tile) { return kLeft ? tile.rows : tile.columns; }
  WF_DEVICE static const RingShape& shape_of(const HopperParams& p) {
    return kLeft ? p.shape.left : p.shape.right;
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
        ByLines ? (kLeft ? HopperTile::kRows : HopperTile::kWide) / HopperTile::kBoxLines / kTurns
                : 1;
    const bool fitted = !kLeft && !ByLines && p.shape.right.box_lines == RingShape::kFitted;
    const int widths = ceil_div<unsigned>(tile.columns, HopperTile::kWidthStep);
    const TensorMap& map = fitted ? p.fitted_maps[widths - 1]
                                  : map_in(p.list == nullptr ? p.maps : p.listed_maps[tile.batch]);
    if (p.list != nullptr) isa::acquire_map(map);
    const int box_lines = ByLines  ? HopperTile::kBoxLines
                          : fitted ? widths * HopperTile::kWidthStep / kTurns
                                   : shape_of(p).box_lines;
    const int lines = ByLines ? round_up<unsigned>(lines_of(tile), HopperTile::kBoxLines)
                              : (lines_of(tile) > 0 ? box_lines : 0) +
                                    (Shared && lines_of(tile) > box_lines ? box_lines : 0);
    const int first_line = Shared ? cluster_rank(p.shape) * box_lines : 0;
    const int origin = (kLeft ? tile.row : tile.column) + first_line;
    const bool ragged = ByLines && p.product.ragged == Ragged::kDepth;
    const bool batched =
        p.list == nullptr && (kLeft ? p.product.left : p.product.right).batch_stride != 0;
    const int batch = batched ? tile.batch : 0;
    const uint64_t policy = isa::cache_policy(shape_of(p).read_once);
    const bool copies = isa::elected();

    // A preshuffled operand's map has cells for rows, and counts pieces of the depth as its
    // batches.
    const bool in_cells = kLeft && !ByLines && p.left_encoding.preshuffled;
    const int cell =
        static_cast<int>(batch * ceil_div<unsigned>(p.product.rows, preshuffle::kCellLines) +
                         origin / preshuffle::kCellLines);
    const int step_depth = 1 << p.shape.step_shift;

    WF_NO_UNROLL
    for (int k = tile.depth_begin; k < tile.depth_end; k += step_depth, ring.advance()) {
      isa::BoxCorner corner = {k, origin, batch};
      if (in_cells)
        corner = {0, cell, (k >> p.shape.step_shift) * (kBoxRowBytes / preshuffle::kPieceBytes)};
      if (ByLines)
        corner = {origin, ragged ? lesser(tile.depth_end - k - HopperTile::kDepth, 0) : k,
                  ragged ? k : batch};
      int address = ring.slot() + first_line * kBoxRowBytes;
      ring.wait_until_empty();
      WF_UNROLL
      for (int i = 0; i < kMostBoxes; ++i) {
        if (!copies || first_line + i * kTurns * box_lines >= lines) break;
        if constexpr (Shared) {
          isa::copy_box_to_pair(address, map, corner, ring.full(), policy);
        } else {
          isa::copy_box(address, map, corner, ring.full(), policy);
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
