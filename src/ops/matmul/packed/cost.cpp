#include "ops/matmul/packed/cost.h"

#include <cmath>
#include <numeric>

namespace wavefit {
namespace {

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  double start = 0.0277;
  double per_wave = 2.05;
  double least_block = 0.624;     // for one warp, however few others there are
  double block_per_warp = 0.215;  // the warps of one of the four schedulers take turns
  double block_per_token = 0.0348;
  double wide_code_factor = 0.96;
  double simt_least_block = 8.86;
  double simt_block_per_warp = 1.06;
  double idle_share = 0.52;  // of the time that a round saves if only some warps have work in it
  double per_slice = 0.0876;
  double loss_per_cell = 0.00627;
  // Under PDL, workgroups go where there is room first, and so spread unevenly. It is worst where a
  // unit should have one, and has room for two.
  double shared_unit_factor = 1.02;
  double spare_room_factor = 1.01;
} costs;

// Memory is at its best with about this many cells in flight for each stage of a unit.
constexpr int kBestCells = 24;

double partly_rounded_up(double rounds) {
  return max(std::lerp(std::ceil(rounds), rounds, min(costs.idle_share, 1.0)), 1.0);
}

// On AMD, from the architecture's rates alone. `per_unit` counts the busiest unit's workgroups.
double wave_loop_microseconds(const PackedProblem& problem, const PackedPlan& plan,
                              int64_t per_unit, const Arch& arch) {
  constexpr double kStartUs = 2.0;    // to fill the tables, wait for the first loads and finish
  constexpr double kLatencyUs = 1.5;  // which two K blocks share
  constexpr int kMaxResidentWaves = 16;
  const Launch& launch = plan.main();
  const int waves = launch.threads.y * launch.threads.z;
  const int room = min(kMaxResidentWaves / plan.pairs / waves,
                       arch.shared_bytes * arch.shared_multiple / launch.shared_bytes);
  const auto resident = static_cast<int>(min(per_unit, room));
  // Waves along the rows find the activations in L1.
  const int codes =
      plan.pairs * StripTile::kStrips * problem.format.block_cells() * packed::kCellBytes;
  const double bytes = codes + min(problem.m, plan.schedule.tile_n) * PackedStageMap::kTokenBytes /
                                   (arch.cache_speed * launch.threads.z);
  const int through_l1 = codes + plan.schedule.tile_n * PackedStageMap::kTokenBytes;
  const double one_wave = max(bytes / arch.unit_bytes_per_us(), through_l1 / arch.l1_bytes_per_us);
  const double block = overlapped(kLatencyUs / 2, resident * waves * one_wave);
  const int blocks = ceil_div(ceil_div(problem.k, packed::kBlockK), plan.slices);
  return static_cast<double>(ceil_div(per_unit, resident)) * (kStartUs + blocks * block);
}

}  // namespace

double packed_microseconds(const PackedProblem& problem, const PackedPlan& plan, const Arch& arch) {
  const Launch& launch = plan.main();
  const int tokens = plan.schedule.tile_n;
  const int cells = problem.format.block_cells();
  const int matrices = min(problem.batches, problem.ragged ? problem.m : problem.batches);
  const int token_tiles =
      problem.ragged ? max(matrices, ceil_div(problem.m, tokens)) : launch.grid.y;
  const int64_t per_unit = ceil_div(int64_t{launch.grid.x} * token_tiles, arch.compute_units);
  if (plan.method == PackedMethod::kWave)
    return wave_loop_microseconds(problem, plan, per_unit, arch);
  const int warps = launch.threads.y * launch.threads.z;
  const int room = min(StripTile::max_warps(tokens) / warps,
                       arch.shared_bytes * arch.shared_multiple / launch.shared_bytes);
  const auto resident = static_cast<int>(min(per_unit, room));

  const double turns = partly_rounded_up(resident * warps / 4.0);
  const double block = (plan.method == PackedMethod::kMma
                            ? max(costs.least_block, costs.block_per_warp * turns)
                            : max(costs.simt_least_block, costs.simt_block_per_warp * turns)) *
                       (1 + costs.block_per_token * tokens) *
                       (cells > 1 ? costs.wide_code_factor : 1.0);
  const double blocks = partly_rounded_up(1.0 * ceil_div(problem.k, packed::kBlockK) / plan.slices);
  const double loop =
      static_cast<double>(ceil_div(per_unit, resident)) * (costs.per_wave + blocks * block);

  const double rows = std::reduce(problem.n.begin(), problem.n.end()) * (problem.gated ? 2.0 : 1.0);
  const double bytes = rows * problem.k * matrices *
                       (cells * packed::kCellBytes + plan.stage.record_bytes) /
                       (packed::kStripRows * packed::kBlockK);
  const int excess = max(resident * warps * StripTile::kStrips * cells - kBestCells, 0);
  const double memory = bytes / arch.bytes_per_us * (1 + costs.loss_per_cell * excess);
  const double spread = per_unit > 1 ? costs.shared_unit_factor
                        : room > 1   ? costs.spare_room_factor
                                     : 1.0;
  return costs.start + costs.per_slice * plan.slices + overlapped(loop, memory) * spread;
}

CostModel packed_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
