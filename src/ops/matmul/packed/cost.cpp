// The constants are microseconds on an H100. Other cards use them with their own compute units and
// bandwidth.
#include "ops/matmul/packed/cost.h"

#include <cmath>
#include <numeric>

namespace wavefit {
namespace {

constexpr double kStart = 1.5;
constexpr double kPerWave = 0.8;
constexpr double kLeastBlock = 0.62;   // for one warp, however few others there are
constexpr double kBlockPerWarp = 0.2;  // the warps of one of the four schedulers take turns
constexpr double kBlockPerToken = 0.02;
constexpr double kWideCodeFactor = 1.4;
constexpr double kPerSlice = 0.04;

// Memory is at its best with about this many cells in flight for each stage of a unit.
constexpr int kBestCells = 24;
constexpr double kLossPerCell = 0.004;
// Under PDL, workgroups go where there is room first, and so spread unevenly. It is worst where a
// unit should have one, and has room for two.
constexpr double kSharedUnitFactor = 1.06;
constexpr double kSpareRoomFactor = 1.12;

}  // namespace

double packed_microseconds(const PackedProblem& problem, const PackedPlan& plan, const Arch& arch) {
  const Launch& launch = plan.main();
  const int tokens = plan.schedule.tile_n;
  const int cells = problem.format.block_cells();
  const int matrices = min(problem.batches, problem.ragged ? problem.m : problem.batches);
  const int token_tiles =
      problem.ragged ? max(matrices, ceil_div(problem.m, tokens)) : launch.grid.y;
  const int64_t per_unit = ceil_div(int64_t{launch.grid.x} * token_tiles, arch.compute_units);
  const int warps = launch.threads.y * launch.threads.z;
  const int room = min(StripTile::max_warps(tokens) / warps,
                       arch.shared_bytes * arch.shared_multiple / launch.shared_bytes);
  const auto resident = static_cast<int>(min(per_unit, room));

  const double block = max(kLeastBlock, kBlockPerWarp * ceil_div(resident * warps, 4)) *
                       (1 + kBlockPerToken * tokens) * (cells > 1 ? kWideCodeFactor : 1.0);
  const int blocks = ceil_div(ceil_div(problem.k, packed::kBlockK), plan.slices);
  const double loop =
      static_cast<double>(ceil_div(per_unit, resident)) * (kPerWave + blocks * block);

  const double rows = std::reduce(problem.n.begin(), problem.n.end()) * (problem.gated ? 2.0 : 1.0);
  const double bytes = rows * problem.k * matrices *
                       (cells * packed::kCellBytes + plan.stage.record_bytes) /
                       (packed::kStripRows * packed::kBlockK);
  const int excess = max(resident * warps * StripTile::kStrips * cells - kBestCells, 0);
  const double memory = bytes / arch.bytes_per_us * (1 + kLossPerCell * excess);
  // The two overlap, but not wholly.
  const double both = std::sqrt(std::hypot(loop * loop, memory * memory));
  const double spread = per_unit > 1 ? kSharedUnitFactor : room > 1 ? kSpareRoomFactor : 1.0;
  return kStart + kPerSlice * plan.slices + both * spread;
}

}  // namespace wavefit
