#include "ops/matmul/portable/cost.h"

#include "ops/matmul/common/plan.h"

namespace wavefit {
namespace {

constexpr double kLaunchUs = 3.0;  // to start a kernel before or after the main loop
constexpr double kTileUs = 1.5;    // to fill the pipeline and run the epilogue
constexpr int kMaxSplits = 64;
constexpr int kMinKPerSplit = 256;

// The share of the peak MMA rate. Smaller tiles wait more for shared memory.
double efficiency(const PortableShape& shape) {
  constexpr double kBySize[] = {0.97, 0.9, 0.75, 0.5};
  const double of_tile = kBySize[static_cast<int>(shape.variant.size)];
  return shape.variant.mma_a == OperandA::kUnaligned ? 0.8 * of_tile : of_tile;
}

// The share of the peak 16-bit rate. With few tokens, loads and the barrier dominate a K block.
double efficiency(const ScaledShape& shape) {
  const double of_tile = shape.variant.tokens / (shape.variant.tokens + 32.0);
  if (shape.widens()) return 0.8 * of_tile;
  if (shape.variant.fp8 == Fp8Mma::kPromoting) return 1.8 * of_tile;
  return shape.element_bytes() == 1 && !shape.target.repeats_operands() ? 2 * of_tile : of_tile;
}

// The time of two things that mostly hide each other.
double overlapped(double one, double other) { return max(one, other) + 0.1 * min(one, other); }

// The average share of a tile's MMAs that run, along an axis. A half-empty last tile costs 2/3.
double mma_share(double length, int tile, bool skips, bool varies) {
  if (!skips) return 1.0;
  if (length <= tile / 2.0) return 0.67;
  return varies ? 1.0 - 0.2 / (length / tile + 0.5) : 1.0;
}

// One batch or group, as if all were alike.
struct Average {
  double m;
  double n;
  double k;
  double tiles;  // of all together
  double batches;
};

Average average(const GemmProblem& problem, const PortableTile& tile) {
  const int batches = problem.batches;
  Average one = {1.0 * problem.m, 1.0 * problem.n, 1.0 * problem.k, 0, 1.0 * batches};
  if (problem.list) {
    one.m = 1.0 * problem.list->m / batches;
    one.n = 1.0 * problem.list->n / batches;
  } else if (problem.ragged == Ragged::kK) {
    one.k /= batches;
  } else if (problem.ragged != Ragged::kNone) {
    double& length = problem.ragged == Ragged::kM ? one.m : one.n;
    one.batches = min(one.batches, length);
    length /= one.batches;
  }
  // Where sizes vary, the last tile along an axis is half empty on average.
  const auto tiles_along = [](double length, int size, bool varies) {
    return varies ? max(length / size + 0.5, 1.0) : ceil_div(static_cast<int>(length), size);
  };
  one.tiles = one.batches * tiles_along(one.m, tile.m, problem.m_divisor() != problem.m) *
              tiles_along(one.n, tile.n, problem.n_divisor() != problem.n);
  return one;
}

int resident_workgroups(int shared_bytes, int in_registers, const Arch& arch) {
  return clamp(arch.shared_multiple * arch.shared_bytes / shared_bytes, 1, in_registers);
}

// `arithmetic_us` is that of one tile, which takes `slowdown` times what its rates say.
std::vector<PortableEstimate> each_split(const GemmProblem& problem, const PortableTile& tile,
                                         double arithmetic_us, double slowdown, const Arch& arch) {
  const Average one = average(problem, tile);
  const double units = arch.compute_units;
  const double b_bytes = size_of(problem.mma_b.type);
  const double a_bytes = problem.is_4_bit() ? 0.5 : b_bytes;
  const double bytes = one.k * (a_bytes * one.m * (problem.mma_a.batches > 1 ? one.batches : 1.0) +
                                b_bytes * one.n * (problem.mma_b.batches > 1 ? one.batches : 1.0));

  // An edge tile loads only what it has.
  const auto m = min<double>(one.m, tile.m);
  const auto n = min<double>(one.n, tile.n);
  const double loads_us =
      max(one.k * (a_bytes * m + b_bytes * n) / arch.cache_speed * units / arch.bytes_per_us,
          bytes / one.tiles / arch.unit_bytes_per_us());
  const double tile_us = overlapped(arithmetic_us, loads_us) * slowdown;
  const double fixed_us = kTileUs / tile.resident;

  const auto tiles = static_cast<int64_t>(one.tiles);
  const int64_t full_waves = tiles / arch.compute_units;
  const int last_tiles = static_cast<int>(tiles % arch.compute_units);
  const auto estimate = [&](int splits) {
    const int last_waves = ceil_div(last_tiles * splits, arch.compute_units);
    const double loop_us =
        full_waves * (tile_us + fixed_us) + last_waves * (tile_us / splits + fixed_us);
    const double reduce_us =
        splits > 1 ? kLaunchUs + 8 * m * n * last_tiles * splits / arch.bytes_per_us : 0.0;

    return PortableEstimate{overlapped(loop_us, bytes / arch.bytes_per_us) + reduce_us,
                            splits > 1 ? last_tiles : 0, splits};
  };
  std::vector<PortableEstimate> all = {estimate(1)};
  if (problem.is_grouped() || problem.options.batch_invariant || last_tiles == 0) return all;
  const int max_splits =
      min(min(kMaxSplits, problem.k / kMinKPerSplit), 3 * arch.compute_units / last_tiles);
  for (int splits = 2; splits <= max_splits; ++splits) {
    if (4.0 * tile.m * tile.n * last_tiles * splits > kMaxPartialBytes) break;
    // Each split has whole K blocks, so some counts are impossible.
    const int k_blocks = ceil_div(problem.k, tile.k);
    if (ceil_div(k_blocks, ceil_div(k_blocks, splits)) == splits) all.push_back(estimate(splits));
  }
  return all;
}

}  // namespace

double copy_us(int64_t bytes, const Arch& arch) {
  return kLaunchUs + 2.0 * bytes / arch.bytes_per_us;
}

PortableTile portable_tile(const PortableShape& shape, const Arch& arch) {
  const bool has_registers =
      shape.variant.size == TileSize::kNarrow || arch.target.has_few_registers;
  return {
      shape.tile_m(),       shape.tile_n,
      shape.block_k,        shape.threads(),
      shape.shared_bytes(), resident_workgroups(shape.shared_bytes(), has_registers ? 2 : 1, arch)};
}

PortableTile portable_tile(const ScaledShape& shape, const Arch& arch) {
  return {
      shape.rows(),         shape.variant.tokens,
      shape.block_k(),      shape.threads(),
      shape.shared_bytes(), resident_workgroups(shape.shared_bytes(), shape.min_resident(), arch)};
}

std::vector<PortableEstimate> estimate_portable(const GemmProblem& problem,
                                                const PortableShape& shape, const Arch& arch) {
  const PortableTile tile = portable_tile(shape, arch);
  const Average one = average(problem, tile);
  // Dequantizing a weight costs as much as 128 more of N.
  const double multiplied =
      mma_share(one.m, shape.tile_m(), shape.variant.skips_rows(),
                problem.m_divisor() != problem.m) *
      shape.tile_m() *
      (mma_share(one.n, shape.tile_n, true, problem.n_divisor() != problem.n) * shape.tile_n +
       (problem.is_4_bit() ? 128 : 0));
  const double arithmetic_us =
      one.k * 2 * multiplied / (efficiency(shape) * arch.unit_flops_per_us);
  // An axis that fits the narrow tile's N keeps too few bytes in flight on a longer side.
  const bool oversized =
      one.n <= kNarrowTileN ? shape.variant.size != TileSize::kNarrow : one.m <= kNarrowTileN;
  return each_split(problem, tile, arithmetic_us, oversized ? 2 : 1, arch);
}

std::vector<PortableEstimate> estimate_portable(const GemmProblem& problem,
                                                const ScaledShape& shape, const Arch& arch) {
  const PortableTile tile = portable_tile(shape, arch);
  const double flops = 2.0 * tile.m * tile.n * round_up<int64_t>(problem.k, tile.k);
  std::vector<PortableEstimate> all =
      each_split(problem, tile, flops / (efficiency(shape) * arch.unit_flops_per_us), 1, arch);
  if (shape.is_sliced()) all.resize(1);
  return all;
}

}  // namespace wavefit
