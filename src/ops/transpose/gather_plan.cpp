// Chooses the box of a gathered tile.
#include <algorithm>
#include <utility>

#include "ops/transpose/plan.h"

namespace wavefit {
namespace {

using Extents = std::array<int64_t, kMaxAxes>;

// The axes of a run, innermost first. All but the last are whole.
struct RunAxes {
  std::array<int, kMaxAxes> axes{};
  int rank = 0;
  int64_t length = 1;

  [[nodiscard]] bool has(int axis) const {
    return std::find(axes.begin(), axes.begin() + rank, axis) != axes.begin() + rank;
  }
};

class Box {
 public:
  explicit Box(const Permutation& p) : p_(p) {
    extents_.fill(1);
    if (p.bits == 4) extents_[0] = extents_[p.axis_with_in_stride(1)] = 2;  // whole bytes
    // Lengthen the shorter run for as long as either can grow.
    while (true) {
      const RunAxes in = in_run();
      const RunAxes out = out_run(kMaxTransposeElements);
      const bool in_first = in.length < out.length;
      if (!grow(in_first ? in : out) && !grow(in_first ? out : in)) break;
    }
  }

  void describe(TransposePlan& plan) {
    GatherTile& tile = plan.gather;
    describe_walk(plan.walk, tile);
    const RunAxes in = in_run();
    const RunAxes out = out_run(GatherTile::kLongRunBytes);

    // Shared memory holds the input's runs one after another, each in whole vectors.
    int64_t step = 1;
    for (int i = 0; i < in.rank; ++i)
      staged_steps_[in.axes[i]] = std::exchange(step, step * extents_[in.axes[i]]);
    step = round_up(p_.bytes(in.length), 16) * 8 / p_.bits;
    for (int axis = 0; axis < p_.rank; ++axis) {
      if (!in.has(axis)) staged_steps_[axis] = std::exchange(step, step * extents_[axis]);
    }

    tile.in = side(in, &Permutation::Axis::in_stride, p_.alignment, 16);
    tile.in.accesses = SmallDivisor::of(ceil_div(p_.bytes(in.length), 16));
    const int word_bytes = max(p_.bits / 8, 4);
    tile.out = side(out, &Permutation::Axis::out_stride, p_.out_alignment, word_bytes);
    tile.out.accesses =
        SmallDivisor::of(ceil_div(p_.bytes(out.length) + (tile.out.aligned ? 0 : 3), word_bytes));
    for (int i = 0; i + 1 < out.rank; ++i)
      tile.out_inner.axes[tile.out_inner.rank++] = tile_axis(out.axes[i], 0);
  }

 private:
  [[nodiscard]] bool whole(int axis) const { return extents_[axis] == p_.axes[axis].size; }

  // Gives whether the run may go on past this axis.
  bool extend(RunAxes& run, int axis) const {
    run.axes[run.rank++] = axis;
    run.length *= extents_[axis];
    return whole(axis);
  }

  [[nodiscard]] RunAxes in_run() const {
    RunAxes run;
    int axis = p_.axis_with_in_stride(1);
    while (axis >= 0 && !run.has(axis) && extend(run, axis))
      axis = p_.axis_with_in_stride(run.length);
    return run;
  }

  [[nodiscard]] RunAxes out_run(int64_t enough_bytes) const {
    RunAxes run;
    while (run.rank < p_.rank && p_.bytes(run.length) < enough_bytes && extend(run, run.rank)) {
    }
    return run;
  }

  bool grow(const RunAxes& run) {
    if (run.rank == 0 || whole(run.axes[run.rank - 1])) return false;
    const int axis = run.axes[run.rank - 1];
    const int64_t before =
        std::exchange(extents_[axis], min(2 * extents_[axis], p_.axes[axis].size));
    int64_t count = 1;
    for (const int64_t extent : extents_) count *= extent;
    const int64_t in_length = in_run().length;
    const bool fits =
        count / in_length * round_up(p_.bytes(in_length), 16) <= GatherTile::kStagedBytes &&
        count / out_run(GatherTile::kLongRunBytes).length <= GatherTile::kMaxOutRuns;
    if (!fits) extents_[axis] = before;
    return fits;
  }

  // Only the last axis of each run can be cut, so there are at most two edge axes.
  void describe_walk(TileWalk& walk, GatherTile& tile) {
    edges_.fill(GatherTile::kNoEdge);
    walk.edge_axes[0] = walk.edge_axes[1] = -1;
    int edges = 0;
    for (int i = 0; i < p_.rank; ++i) {
      if (whole(i)) continue;
      const Permutation::Axis& axis = p_.axes[i];
      if (axis.size % extents_[i] != 0) {
        edges_[i] = edges;
        tile.edge_sizes[edges] = axis.size;
        tile.edge_extents[edges] = static_cast<int>(extents_[i]);
        walk.edge_axes[edges++] = walk.rank;
      }
      walk.axes[walk.rank++] = {checked_tiles(ceil_div(axis.size, extents_[i])),
                                p_.bytes(axis.in_stride * extents_[i]),
                                p_.bytes(axis.out_stride * extents_[i])};
    }
  }

  [[nodiscard]] GatherTile::Axis tile_axis(int axis, int64_t stride) const {
    return {SmallDivisor::of(extents_[axis]), edges_[axis], static_cast<int>(staged_steps_[axis]),
            p_.bytes(stride)};
  }

  [[nodiscard]] GatherTile::Side side(const RunAxes& run, int64_t Permutation::Axis::* stride,
                                      int alignment, int access_bytes) const {
    GatherTile::Side side = {
        .runs = {},
        .run_count = 1,
        .inner = SmallDivisor::of(1),
        .stretch = {SmallDivisor::of(1), GatherTile::kNoEdge, 0, 0},
        .accesses = {},
        .aligned = alignment >= access_bytes && p_.bytes(run.length) % access_bytes == 0};
    if (run.rank > 0) {
      const int last = run.axes[run.rank - 1];
      side.inner = SmallDivisor::of(run.length / extents_[last]);
      side.stretch = tile_axis(last, 0);
      side.aligned &= p_.bytes(side.inner.divisor * p_.axes[last].size) % access_bytes == 0;
    }
    for (int axis = 0; axis < p_.rank; ++axis) {
      if (run.has(axis)) continue;
      side.aligned &= p_.bytes(p_.axes[axis].*stride) % access_bytes == 0;
      if (extents_[axis] == 1) continue;
      side.runs.axes[side.runs.rank++] = tile_axis(axis, p_.axes[axis].*stride);
      side.run_count *= static_cast<int>(extents_[axis]);
    }
    return side;
  }

  const Permutation& p_;
  Extents extents_{};
  Extents staged_steps_{};
  std::array<int, kMaxAxes> edges_{};
};

}  // namespace

void plan_gather(const Permutation& permutation, TransposePlan& plan) {
  Box(permutation).describe(plan);
}

}  // namespace wavefit
