// The part of an operand that a tile needs, and how much of it vector loads can reach.
#pragma once

#include "ops/matmul/common/device/tile.h"
#include "ops/matmul/portable/operand_tile.h"

namespace wavefit::portable {

// A tile's range of K, counted from the start of its first K block.
struct KRange {
  int origin;  // in the GEMM's K
  int begin;   // under 8: if a group starts inside a vector, its K blocks start with that vector
  int end;
};

// A tile's rows of an operand.
struct OperandView {
  MatrixStack stack;
  int batch;
  int first_row;
  int rows;
  int all_rows;  // of the operand
  int all_k;
  KRange k;

  [[nodiscard]] WF_DEVICE int64_t index(MatrixCoords coords) const {
    return stack.index(batch, first_row + coords.row, k.origin + coords.k);
  }
};

template <OperandTile O>
WF_DEVICE OperandView view_of(const Matmul& matmul, const GemmTile& tile, const KRange& k) {
  if constexpr (O.is_b) {
    return {matmul.mma_b, tile.batch, tile.column, tile.columns, matmul.n, matmul.k, k};
  } else {
    return {matmul.mma_a, tile.batch, tile.row, tile.rows, matmul.m, matmul.k, k};
  }
}

// The predicate of a checked load, relative to some first element.
struct LoadMask {
  int rows;
  int first_k;  // relative to the first k that it contains
  unsigned k_count;

  [[nodiscard]] WF_DEVICE bool contains(int block_start, MatrixCoords coords) const {
    const unsigned k = first_k + block_start + coords.k;  // huge if it is too early
    return coords.row < rows && k < k_count;
  }
};

// Vector loads take kAccess contiguous elements, in a range of K. If MN-major they may bring rows
// past the tile, which reach no result. If K-major they must not bring K past it.
template <OperandTile O>
class Region {
 public:
  static constexpr int kAccess =
      O.path == LoadPath::kDequant ? kChunkElements : OperandTile::kVectorLength;

  WF_DEVICE static int64_t leading_dim(const OperandView& view) {
    return O.mn_major ? view.stack.column_stride : view.stack.row_stride;
  }

  // `aligned` says whether a vector load may start at the tile's first element.
  WF_DEVICE Region(const OperandView& view, bool aligned) : rows_(view.rows) {
    // A realigned vector comes from the two aligned ones around it.
    constexpr int kOverread = O.path == LoadPath::kRealigned ? kAccess : 0;
    const KRange& k = view.k;
    const int remaining_k = view.all_k - k.origin;
    const bool at_start = kOverread > 0 && k.origin == 0;
    int end = k.end;
    if constexpr (O.mn_major) {
      // An overread stays inside the operand, except at its first and last k.
      const bool before = at_start && view.first_row < kOverread;
      const bool after = view.first_row + round_up(rows_, kAccess) + kOverread > view.all_rows;
      begin_ = max(k.begin, before ? 1 : 0);
      if (after) end = min(end, remaining_k - 1);
    } else {
      begin_ = k.begin > 0 || at_start ? kAccess : 0;
      end = min(end, remaining_k - kOverread) & -kAccess;
    }
    const int64_t stride = leading_dim(view);
    const int64_t inner = O.mn_major ? view.stack.row_stride : view.stack.column_stride;
    const bool single = (O.mn_major ? view.all_k : view.all_rows) == 1;
    const bool good_stride = stride >= kAccess + kOverread && stride < int64_t{1} << 30 &&
                             (kOverread > 0 || stride % kAccess == 0);
    end_ = aligned && inner == 1 && (single || good_stride) ? end : 0;
  }

  [[nodiscard]] WF_DEVICE LoadMask mask_from(MatrixCoords first) const {
    return {rows_ - first.row, first.k - begin_, static_cast<unsigned>(max(end_ - begin_, 0))};
  }

  // The leading K blocks that need no checks.
  [[nodiscard]] WF_DEVICE int full_blocks() const {
    return rows_ == O.rows && begin_ == 0 ? end_ / O.block_k : 0;
  }

  // The residue is the elements that the mask leaves out. The first K block may have some, and so
  // may all from a later one on.
  [[nodiscard]] WF_DEVICE bool has_head_residue(const KRange& k) const { return begin_ > k.begin; }
  [[nodiscard]] WF_DEVICE int first_tail_residue(const KRange& k) const {
    return end_ < k.end ? max(end_, 0) / O.block_k : k.end;
  }

 private:
  int rows_;
  int begin_;
  int end_;
};

}  // namespace wavefit::portable
