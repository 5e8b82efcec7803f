#include "ops/matmul/portable/cost.h"

#include "ops/matmul/common/plan.h"

namespace wavefit {
namespace {

constexpr double kHelperUs = 3.0;  // to start a kernel before or after the main loop
constexpr double kTileUs = 1.5;    // to fill the pipeline and store the sums
constexpr int kMostSplits = 64;
constexpr int kMinKPerSplit = 256;

// A unit can draw this many times its share of the memory's rate, and from the cache more.
constexpr double kMemoryShare = 1.5;
constexpr double kCacheShare = 2.0;

// Of the matrix units' rate. Smaller tiles wait more for shared memory.
double efficiency(const PortableShape& shape) {
  const TileSize size = shape.variant.size;
  const double of_tile = size == TileSize::kWide ? 0.9 : (size == TileSize::kSquare ? 0.75 : 0.5);
  return shape.variant.mma_a == LeftOperand::kUnaligned ? 0.8 * of_tile : of_tile;
}

// Of the matrix units' rate on 16-bit types. With few tokens a step is mostly its loads and
// barrier.
double efficiency(const ScaledShape& shape) {
  const double of_tile = shape.variant.tokens / (shape.variant.tokens + 32.0);
  if (shape.widens()) return 0.8 * of_tile;
  return shape.element_bytes() == 1 && !shape.target.repeats_operands() ? 2 * of_tile : of_tile;
}

// The time of two things that mostly hide each other.
double overlapped(double one, double other) { return max(one, other) + 0.1 * min(one, other); }

// Of a tile's arithmetic, on average over an axis. A last tile that is half empty takes two thirds.
double multiplied_share(double length, int tile, bool skips, bool varies) {
  if (!skips) return 1.0;
  if (length <= tile / 2.0) return 0.67;
  return varies ? 1.0 - 0.2 / (length / tile + 0.5) : 1.0;
}

// One batch or group, as if all were alike.
struct Typical {
  double rows;
  double columns;
  double depth;
  double tiles;  // of all together
  double batches;
};

Typical typical(const GemmProblem& problem, const PortableTile& tile) {
  const int batches = problem.batches;
  Typical one = {1.0 * problem.m, 1.0 * problem.n, 1.0 * problem.k, 0, 1.0 * batches};
  if (problem.list) {
    one.rows = 1.0 * problem.list->m / batches;
    one.columns = 1.0 * problem.list->n / batches;
  } else if (problem.ragged == Ragged::kK) {
    one.depth /= batches;
  } else if (problem.ragged != Ragged::kNone) {
    double& length = problem.ragged == Ragged::kM ? one.rows : one.columns;
    one.batches = min(one.batches, length);
    length /= one.batches;
  }
  // Where sizes vary, the last tile along an axis is half empty on average.
  const auto tiles_along = [](double length, int size, bool varies) {
    return varies ? max(length / size + 0.5, 1.0) : ceil_div(static_cast<int>(length), size);
  };
  one.tiles = one.batches * tiles_along(one.rows, tile.rows, problem.m_divisor() != problem.m) *
              tiles_along(one.columns, tile.columns, problem.n_divisor() != problem.n);
  return one;
}

int resident_workgroups(int shared_bytes, int in_registers, const Arch& arch) {
  return clamp(arch.shared_multiple * arch.shared_bytes / shared_bytes, 1, in_registers);
}

// `arithmetic_us` is that of one tile, which takes `slowdown` times what its rates say.
std::vector<PortableEstimate> each_split(const GemmProblem& problem, const PortableTile& tile,
                                         double arithmetic_us, double slowdown, const Arch& arch) {
  const Typical one = typical(problem, tile);
  const double units = arch.compute_units;
  const double right_bytes = size_of(problem.mma_b.type);
  const double left_bytes = problem.is_4_bit() ? 0.5 : right_bytes;
  const double bytes =
      one.depth * (left_bytes * one.rows * (problem.mma_a.batches > 1 ? one.batches : 1.0) +
                   right_bytes * one.columns * (problem.mma_b.batches > 1 ? one.batches : 1.0));

  // A short tile loads only what it has.
  const auto rows = min<double>(one.rows, tile.rows);
  const auto columns = min<double>(one.columns, tile.columns);
  const double loads_us = max(one.depth * (left_bytes * rows + right_bytes * columns) / kCacheShare,
                              bytes / one.tiles / kMemoryShare) *
                          units / arch.bytes_per_us;
  const double tile_us = overlapped(arithmetic_us, loads_us) * slowdown;
  const double fixed_us = kTileUs / tile.resident;

  const auto tiles = static_cast<int64_t>(one.tiles);
  const int64_t full_waves = tiles / arch.compute_units;
  const int last_tiles = static_cast<int>(tiles % arch.compute_units);
  const auto estimate = [&](int splits) {
    const int last_waves = ceil_div(last_tiles * splits, arch.compute_units);
    const double loop_us =
        full_waves * (tile_us + fixed_us) + last_waves * (tile_us / splits + fixed_us);
    const double join_us =
        splits > 1 ? kHelperUs + 8 * rows * columns * last_tiles * splits / arch.bytes_per_us : 0.0;

    return PortableEstimate{overlapped(loop_us, bytes / arch.bytes_per_us) + join_us,
                            splits > 1 ? last_tiles : 0, splits};
  };
  std::vector<PortableEstimate> all = {estimate(1)};
  if (problem.is_grouped() || problem.options.batch_invariant || last_tiles == 0) return all;
  const int most_splits =
      min(min(kMostSplits, problem.k / kMinKPerSplit), 3 * arch.compute_units / last_tiles);
  for (int splits = 2; splits <= most_splits; ++splits) {
    if (4.0 * tile.rows * tile.columns * last_tiles * splits > kMostPartialBytes) break;
    // Parts are whole steps, so some counts cannot be had.
    const int steps = ceil_div(problem.k, tile.depth);
    if (ceil_div(steps, ceil_div(steps, splits)) == splits) all.push_back(estimate(splits));
  }
  return all;
}

}  // namespace

double copy_us(int64_t bytes, const Arch& arch) {
  return kHelperUs + 2.0 * bytes / arch.bytes_per_us;
}

PortableTile portable_tile(const PortableShape& shape, const Arch& arch) {
  const bool has_registers =
      shape.variant.size == TileSize::kNarrow || arch.target.has_few_registers;
  return {
      kPortableRows,        shape.columns,
      shape.depth,          shape.threads(),
      shape.shared_bytes(), resident_workgroups(shape.shared_bytes(), has_registers ? 2 : 1, arch)};
}

PortableTile portable_tile(const ScaledShape& shape, const Arch& arch) {
  return {shape.rows(),
          shape.variant.tokens,
          shape.depth(),
          shape.threads(),
          shape.shared_bytes(),
          resident_workgroups(shape.shared_bytes(), shape.least_resident(), arch)};
}

std::vector<PortableEstimate> estimate_portable(const GemmProblem& problem,
                                                const PortableShape& shape, const Arch& arch) {
  const PortableTile tile = portable_tile(shape, arch);
  const Typical one = typical(problem, tile);
  // Decoding a weight costs as much as 96 more columns.
  const double multiplied =
      multiplied_share(one.rows, kPortableRows, shape.variant.skips_rows(),
                       problem.m_divisor() != problem.m) *
      kPortableRows *
      (multiplied_share(one.columns, shape.columns, true, problem.n_divisor() != problem.n) *
           shape.columns +
       (problem.is_4_bit() ? 96 : 0));
  const double arithmetic_us =
      one.depth * 2 * multiplied / (efficiency(shape) * arch.unit_flops_per_us);
  // An axis that the narrow side would hold keeps too few bytes in flight on a longer one.
  const bool oversized = one.columns <= kNarrowColumns ? shape.variant.size != TileSize::kNarrow
                                                       : one.rows <= kNarrowColumns;
  return each_split(problem, tile, arithmetic_us, oversized ? 2 : 1, arch);
}

std::vector<PortableEstimate> estimate_portable(const GemmProblem& problem,
                                                const ScaledShape& shape, const Arch& arch) {
  const PortableTile tile = portable_tile(shape, arch);
  const double flops = 2.0 * tile.rows * tile.columns * round_up<int64_t>(problem.k, tile.depth);
  return each_split(problem, tile, flops / (efficiency(shape) * arch.unit_flops_per_us), 1, arch);
}

}  // namespace wavefit
