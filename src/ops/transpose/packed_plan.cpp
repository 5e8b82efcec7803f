// Chooses the axes that make a packed tile's rows and columns.
#include <algorithm>
#include <utility>

#include "ops/transpose/plan.h"

namespace wavefit {
namespace {

class Matrices {
 public:
  Matrices(const Permutation& p, const PackedChoice& choice) : p_(p), choice_(choice) {}

  [[nodiscard]] std::span<const int> column_axes() const {
    return std::span(choice_.column_axes).first(choice_.column_rank);
  }
  [[nodiscard]] bool is_column_axis(int axis) const {
    return std::ranges::find(column_axes(), axis) != column_axes().end();
  }
  [[nodiscard]] int64_t rows() const {
    const Permutation::Axis& last = p_.axes[choice_.row_rank - 1];
    return last.out_stride * last.size;
  }
  [[nodiscard]] int64_t columns() const {
    const Permutation::Axis& last = p_.axes[column_axes().back()];
    return last.in_stride * last.size;
  }

  // In a long row, two tiles would each write half of a sector, which is slower than a ragged tile.
  [[nodiscard]] bool outputs_aligned() const {
    constexpr int kLongRowBytes = 2048;
    const int64_t bytes = p_.bytes(rows());
    return p_.out_alignment == 16 && bytes % (bytes < kLongRowBytes ? 16 : kHaloBytes) == 0;
  }

  [[nodiscard]] bool inputs_aligned() const {
    bool aligned = p_.alignment == 16 && p_.bytes(columns()) % 16 == 0;
    for (int i = 0; i < p_.rank; ++i)
      aligned &= is_column_axis(i) || p_.bytes(p_.axes[i].in_stride) % 16 == 0;
    return aligned;
  }

  [[nodiscard]] PackedTile tile() const {
    return packed_tile(p_.bits, !inputs_aligned() || !outputs_aligned(),
                       choice_.row_rank + choice_.column_rank > 2);
  }

  // The share of the tiles' elements that exist.
  [[nodiscard]] double fill() const {
    const auto along = [](int64_t size, int extent) {
      return static_cast<double>(size) / static_cast<double>(round_up(size, extent));
    };
    return along(rows(), tile().rows()) * along(columns(), tile().columns());
  }

 private:
  const Permutation& p_;
  const PackedChoice& choice_;
};

void add_axis(AxisSpan& span, int64_t size, int64_t step) {
  span.sizes[span.rank] = Divisor::of(static_cast<uint32_t>(clamp(size, 1, UINT32_MAX)));
  span.steps[span.rank++] = step;
}

}  // namespace

// Spanning axes costs a table, so a side takes one more only while it is short or unaligned.
std::vector<PackedChoice> packed_choices(const Permutation& p) {
  constexpr int64_t kLongBytes = 4096;
  const auto is_enough = [&](int64_t length) {
    return p.bits < 8 || (p.bytes(length) % kHaloBytes == 0 && p.bytes(length) >= kLongBytes);
  };
  std::vector<PackedChoice> choices;
  for (int row_rank = 1; row_rank < p.rank && p.bits <= 64; ++row_rank) {
    PackedChoice choice = {row_rank, 0, {}};
    const Matrices matrices(p, choice);
    for (int axis = p.axis_with_in_stride(1); axis >= row_rank;
         axis = p.axis_with_in_stride(matrices.columns())) {
      choice.column_axes.at(choice.column_rank++) = axis;
      const bool fits =
          !matrices.tile().spans || max(matrices.rows(), matrices.columns()) <= INT32_MAX;
      if (fits && matrices.fill() >= 0.5) choices.push_back(choice);
      if (is_enough(matrices.columns())) break;
    }
    if (is_enough(matrices.rows())) break;
  }
  return choices;
}

void plan_packed(const Permutation& p, const PackedChoice& choice, bool columns_first,
                 TransposePlan& plan) {
  const Matrices matrices(p, choice);
  const PackedTile tile = matrices.tile();
  plan.packed = tile;
  plan.matrix = {matrices.rows(),
                 matrices.columns(),
                 matrices.outputs_aligned() ? 0 : kHaloBytes,
                 matrices.inputs_aligned(),
                 {},
                 {}};
  PackedMatrix& matrix = plan.matrix;
  for (const Permutation::Axis& axis : std::span(p.axes).first(choice.row_rank))
    add_axis(matrix.row_axes, axis.size, p.bytes(axis.in_stride));
  for (const int axis : matrices.column_axes())
    add_axis(matrix.column_axes, p.axes[axis].size, p.bytes(p.axes[axis].out_stride));

  TileWalk& walk = plan.walk;
  const auto add = [&](const Permutation::Axis& axis, int extent) {
    walk.axes[walk.rank] = {Divisor::of(checked_tiles(ceil_div(axis.size, extent))),
                            p.bytes(axis.in_stride * extent), p.bytes(axis.out_stride * extent)};
    return walk.rank++;
  };
  // The tables of a tile that spans axes start at the matrix's origin.
  const int first_column_axis = choice.column_axes[0];
  const Permutation::Axis columns = {matrix.columns, 1,
                                     tile.spans ? 0 : p.axes[first_column_axis].out_stride};
  const int halo_rows = matrix.halo_bytes * 8 / p.bits;
  if (columns_first) walk.edge_axes[1] = add(columns, tile.columns());
  walk.edge_axes[0] =
      add({matrix.rows + max(halo_rows - 1, 0), tile.spans ? 0 : p.axes[0].in_stride, 1},
          tile.rows() - halo_rows);
  for (int i = choice.row_rank; i < p.rank; ++i) {
    if (!matrices.is_column_axis(i)) add(p.axes[i], 1);
    if (i == first_column_axis && !columns_first) walk.edge_axes[1] = add(columns, tile.columns());
  }
}

}  // namespace wavefit
