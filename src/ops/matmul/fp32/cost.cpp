#include "ops/matmul/fp32/cost.h"

namespace wavefit {
namespace {

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  double start = 1.35;

  // For one K block of a tile.
  double per_token = 0.0216;
  double decode = 0.441;
  double decode_packed = 0.602;
  double mn_major_factor = 0.979;  // on decoding
  double latency = 0.724;          // of its loads, which only other workgroups can hide

  double store = 0.0519;  // in K blocks
  double reduce = 3.21;
  double reduce_per_partial = 6.69e-07;
} costs;

}  // namespace

double fp32_microseconds(const GemmProblem& problem, const GemmSchedule& schedule,
                         const Fp32Variant& tile, const Arch& arch) {
  const double block =
      costs.per_token * tile.tokens + (tile.packed ? costs.decode_packed : costs.decode) *
                                          (problem.mma_a.mn_major() ? costs.mn_major_factor : 1.0);
  const int mean = ceil_div(problem.n, problem.ragged != Ragged::kNone ? problem.batches : 1);
  const int64_t tiles = int64_t{schedule.tiles_m} * ceil_div(mean, tile.tokens) * problem.batches;
  const int partials = schedule.split_tiles * schedule.splits;

  // The K blocks of the busiest unit.
  const auto rounds = [&](int64_t workgroups) {
    return static_cast<double>(ceil_div(workgroups, arch.compute_units));
  };
  const auto length = [](int k) { return ceil_div(k, Fp32Tile::kBlockK) + costs.store; };
  const double whole = rounds(tiles - schedule.split_tiles);
  const double blocks = whole * length(problem.k) + rounds(partials) * length(schedule.k_per_split);
  // Its longest workgroups may end alone.
  const double longest = whole > 0 ? whole : rounds(partials);
  const double alone =
      max(std::ceil(longest / tile.resident()) *
                  length(whole > 0 ? problem.k : schedule.k_per_split) * tile.resident() -
              blocks,
          0.0) /
      (tile.resident() - 1);
  return costs.start + blocks * block + alone * costs.latency +
         (partials > 0
              ? costs.reduce + costs.reduce_per_partial * partials * schedule.tile_elements()
              : 0.0);
}

CostModel fp32_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
