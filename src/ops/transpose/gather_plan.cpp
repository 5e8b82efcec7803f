// Chooses the box of a gathered tile, and how it lies in shared memory.
#include <algorithm>
#include <bit>
#include <numeric>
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
  [[nodiscard]] int last() const { return axes[rank - 1]; }
  void add(int axis, int64_t extent) {
    axes[rank++] = axis;
    length *= extent;
  }
};

class Box {
 public:
  // The input's runs get about `in_bytes`. The rest of the room goes to the output's, whose ends
  // cost more.
  Box(const Permutation& p, const GatherChoice& choice) : p_(p), room_(choice.staged_bytes) {
    extents_.fill(1);
    if (p.bits == 4) extents_[0] = extents_[p.axis_with_in_stride(1)] = 2;  // whole bytes
    const int64_t wanted = max(choice.in_bytes * 8 / p.bits, 1);
    for (RunAxes in = in_run(); in.rank > 0 && !whole(in.last()); in = in_run()) {
      const int64_t inner = in.length / extents_[in.last()];
      if (inner > wanted / 2 && in.rank > 1) break;
      const bool takes_all = 2 * in.length / extents_[in.last()] * size(in.last()) <= 3 * wanted;
      cut(in.last(), takes_all ? size(in.last()) : wanted / inner, inner);
      if (!whole(in.last())) break;
    }
    for (int axis = 0; axis < p.rank; ++axis) {
      cut(axis, most_that_fits(axis), p.axes[axis].out_stride);
      if (!whole(axis)) break;
    }
    lay_out(0);
  }

  void describe(TransposePlan& plan, const GatherChoice& choice) {
    GatherTile& tile = plan.gather;
    describe_walk(plan.walk, tile, choice.inputs_first);
    const RunAxes in = in_run();
    const auto [padding, shift] = choice.avoids_conflicts ? fewest_conflicts() : std::pair(0, 0);
    tile.swizzle_shift = shift;
    tile.staged_bytes = static_cast<int>(lay_out(padding));
    tile.in = side(in, &Permutation::Axis::in_stride, in.rank > 0 ? extents_[in.last()] : 1);
    tile.in_vectors = SmallDivisor::of(ceil_div(p_.bytes(in.length) + misalignment(in), 16));

    const RunAxes out = out_run();
    tile.out = side(out, &Permutation::Axis::out_stride, stretch_of(out));
    for (int i = 0; i + 1 < out.rank; ++i)
      tile.out_inner.axes[tile.out_inner.rank++] = tile_axis(i, 0);
    const int64_t ends = tile.out.stretch | extents_[out.last()] | size(out.last());
    tile.has_whole_words =
        p_.out_alignment >= 4 && tile.out.inner * (ends & -ends) * p_.bits % 32 == 0;
  }

 private:
  [[nodiscard]] int64_t size(int axis) const { return p_.axes[axis].size; }
  [[nodiscard]] bool whole(int axis) const { return extents_[axis] == size(axis); }
  [[nodiscard]] int64_t count() const {
    return std::reduce(extents_.begin(), extents_.end(), int64_t{1}, std::multiplies());
  }

  // The fewest steps of `inner` elements that make whole sectors.
  [[nodiscard]] int64_t sector_steps(int64_t inner) const {
    constexpr int64_t kSectorBits = 8 * GatherTile::kSectorBytes;
    return kSectorBits / std::gcd(inner * p_.bits, kSectorBits);
  }

  // Lengthens an axis to even shares of at most `most`, in whole sectors if that adds few tiles.
  void cut(int axis, int64_t most, int64_t inner) {
    const int64_t least_step = p_.bits == 4 && inner % 2 != 0 ? 2 : 1;
    const int64_t sector = sector_steps(inner);
    const bool aligns = most >= sector && 4 * (most / sector * sector) >= 3 * most;
    const int64_t step = aligns ? sector : least_step;
    const int64_t tiles = ceil_div(size(axis), max(most / step, 1) * step);
    const int64_t extent =
        most >= size(axis) ? size(axis) : round_up(ceil_div(size(axis), tiles), step);
    if (extent > extents_[axis]) extents_[axis] = min(extent, size(axis));
  }

  int64_t most_that_fits(int axis) {
    const int64_t before = extents_[axis];
    int64_t low = before;
    int64_t high = min(size(axis), room_ * 2);
    while (low < high) {
      extents_[axis] = (low + high + 1) / 2;
      const RunAxes out = out_run();
      const int64_t out_runs =
          count() / out.length * ceil_div(extents_[out.last()], stretch_of(out));
      const bool fits = count() / in_run().length <= GatherTile::kMaxRuns &&
                        out_runs <= GatherTile::kMaxRuns && lay_out(0) <= room_;
      fits ? low = extents_[axis] : high = extents_[axis] - 1;
    }
    extents_[axis] = before;
    return low;
  }

  [[nodiscard]] RunAxes in_run() const {
    RunAxes run;
    for (int axis = p_.axis_with_in_stride(1); axis >= 0 && !run.has(axis);
         axis = p_.axis_with_in_stride(run.length)) {
      run.add(axis, extents_[axis]);
      if (!whole(axis)) break;
    }
    return run;
  }

  [[nodiscard]] int64_t max_out_run() const {
    constexpr int kMaxBytes = 2048;  // so that every warp has some
    return min(GatherTile::kMaxRunElements, kMaxBytes * 8 / p_.bits);
  }

  // It may be too long by its last axis, and is then stored in pieces.
  [[nodiscard]] RunAxes out_run() const {
    RunAxes run;
    do {
      run.add(run.rank, extents_[run.rank]);
    } while (whole(run.last()) && run.rank < p_.rank && 2 * run.length <= max_out_run());
    return run;
  }

  // Of each piece.
  [[nodiscard]] int64_t stretch_of(const RunAxes& out) const {
    const int64_t extent = extents_[out.last()];
    const int64_t inner = out.length / extent;
    const int64_t most = max_out_run() / inner;
    if (extent <= most) return extent;
    const int64_t sector = sector_steps(inner);
    const int64_t step = most >= sector ? sector : 1;
    return round_up(ceil_div(extent, ceil_div(extent, most / step * step)), step);
  }

  // The most bytes into a vector at which a run may start.
  [[nodiscard]] int64_t misalignment(const RunAxes& in) const {
    int64_t alignment = p_.alignment;
    for (int axis = 0; axis < p_.rank; ++axis) {
      const int64_t step = !in.has(axis) ? 1 : whole(axis) ? 0 : extents_[axis];
      alignment = std::gcd(alignment, p_.bytes(p_.axes[axis].in_stride * step));
    }
    return 16 - alignment;
  }

  // Gives the bytes. No two runs share a vector, and each step equals the input's modulo 16.
  int64_t lay_out(int padding) {
    const int places_per_byte = p_.bits == 4 ? 2 : 1;
    const RunAxes in = in_run();
    for (int i = 0; i < in.rank; ++i)
      staged_steps_[in.axes[i]] = p_.axes[in.axes[i]].in_stride * max(p_.bits / 8, 1);
    const int64_t gap = misalignment(in);
    int64_t span = p_.bytes(in.length);
    for (int axis = 0; axis < p_.rank; ++axis) {
      if (in.has(axis)) continue;
      const int64_t least = span + gap + std::exchange(padding, 0);
      const int64_t step = least + ((p_.bytes(p_.axes[axis].in_stride) - least) & 15);
      staged_steps_[axis] = step * places_per_byte;
      span += (extents_[axis] - 1) * step;
    }
    return round_up(span + gap, kPanelBytes);
  }

  // The passes over the banks that a warp makes for one element of each word, at a few places.
  [[nodiscard]] int conflicts(int shift) const {
    constexpr int kSamples = 3;
    const RunAxes out = out_run();
    const int word_bytes = max(p_.bits / 8, 4);
    const int word_elements = GatherTile::word_elements(p_.bits);
    const int lanes = kPanelBytes / word_bytes;
    int passes = 0;
    for (int sample = 0; sample < kSamples; ++sample) {
      std::array<int64_t, kGroupThreads> words{};
      for (int lane = 0; lane < lanes; ++lane) {
        int64_t position = (int64_t{sample * lanes + lane} * word_elements + sample) % out.length;
        int64_t place = 0;
        for (int axis = 0; axis < out.rank; position /= extents_[axis++])
          place += position % extents_[axis] * staged_steps_[axis];
        const auto byte = static_cast<unsigned>(p_.bits == 4 ? place / 2 : place);
        words[lane] =
            (shift == 0 ? byte : GatherTile::swizzled(byte, shift, word_bytes)) / word_bytes;
      }
      std::sort(words.begin(), words.begin() + lanes);
      std::array<int, kGroupThreads> in_bank{};
      std::for_each(words.begin(), std::unique(words.begin(), words.begin() + lanes),
                    [&](int64_t word) { ++in_bank[word % lanes]; });
      passes += std::ranges::max(in_bank);
    }
    return passes;
  }

  // The padding of a run, and the swizzle's shift. Swizzling costs instructions, so it must gain.
  std::pair<int, int> fewest_conflicts() {
    constexpr int kSwizzleCost = 2;
    const int least_shift = 7 - std::countr_zero(static_cast<unsigned>(max(p_.bits / 8, 4)));
    std::pair best(0, 0);
    int fewest = INT32_MAX;
    for (const int padding : {0, 16}) {
      if (lay_out(padding) > room_ + room_ / 8) break;
      for (int shift = 0; shift < least_shift + 6; shift = max(shift + 1, least_shift)) {
        const int cost = conflicts(shift) + (shift > 0 ? kSwizzleCost : 0);
        if (cost >= fewest) continue;
        fewest = cost;
        best = {padding, shift};
      }
    }
    return best;
  }

  // Only the last axis of each run can be cut.
  void describe_walk(TileWalk& walk, GatherTile& tile, bool inputs_first) {
    edges_.fill(GatherTile::kNoEdge);
    std::ranges::fill(tile.edge_sizes, 1);
    std::ranges::fill(tile.edge_extents, 1);
    walk.edge_axes[0] = walk.edge_axes[1] = -1;
    std::array<int, kMaxAxes> order{};
    std::iota(order.begin(), order.end(), 0);
    const RunAxes in = in_run();
    if (in.rank > 0 && inputs_first)
      std::rotate(order.begin(), order.begin() + in.last(), order.begin() + in.last() + 1);
    int edges = 0;
    for (const int i : std::span(order).first(p_.rank)) {
      const Permutation::Axis& axis = p_.axes[i];
      if (whole(i)) continue;
      if (axis.size % extents_[i] != 0) {
        edges_[i] = edges;
        tile.edge_sizes[edges] = axis.size;
        tile.edge_extents[edges] = static_cast<int>(extents_[i]);
        walk.edge_axes[edges++] = walk.rank;
      }
      walk.axes[walk.rank++] = {Divisor::of(checked_tiles(ceil_div(axis.size, extents_[i]))),
                                p_.bytes(axis.in_stride * extents_[i]),
                                p_.bytes(axis.out_stride * extents_[i])};
    }
  }

  [[nodiscard]] GatherTile::Axis tile_axis(int axis, int64_t stride) const {
    return {SmallDivisor::of(extents_[axis]), edges_[axis], static_cast<int>(staged_steps_[axis]),
            p_.bytes(stride)};
  }

  [[nodiscard]] GatherTile::Side side(const RunAxes& run, int64_t Permutation::Axis::* stride,
                                      int64_t stretch) const {
    const SmallDivisor one = SmallDivisor::of(1);
    GatherTile::Side side = {{}, 1, 1, static_cast<int>(stretch), {one, GatherTile::kNoEdge, 0, 0},
                             one};
    if (run.rank > 0) {
      const int last = run.last();
      side.inner = static_cast<int>(run.length / extents_[last]);
      side.pieces = SmallDivisor::of(ceil_div(extents_[last], stretch));
      side.run_count = static_cast<int>(side.pieces.divisor);
      side.stretch_axis = tile_axis(last, p_.axes[last].*stride * stretch);
    }
    for (int axis = 0; axis < p_.rank; ++axis) {
      if (run.has(axis) || extents_[axis] == 1) continue;
      side.runs.axes[side.runs.rank++] = tile_axis(axis, p_.axes[axis].*stride);
      side.run_count *= static_cast<int>(extents_[axis]);
    }
    return side;
  }

  const Permutation& p_;
  int64_t room_;
  Extents extents_{};
  Extents staged_steps_{};
  std::array<int, kMaxAxes> edges_{};
};

}  // namespace

void plan_gather(const Permutation& permutation, const GatherChoice& choice, TransposePlan& plan) {
  Box(permutation, choice).describe(plan, choice);
}

}  // namespace wavefit
