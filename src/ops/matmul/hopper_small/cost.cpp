#include "ops/matmul/hopper_small/cost.h"

#include "ops/matmul/hopper/plan.h"

namespace wavefit {
namespace {

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  double start = 2.3;
  double cluster_start = 0.1;
  double tile = 1.2;
  double multiply = 0.00115;
  double promote = 0.0008;
  double min_block = 0.08;
  double receive_per_kb = 0.0068;
  double fetch_per_kb = 0.0105;
  double per_box = 0.01;
  double latency = 1.0;
  double memory = 1.1;
  double store_per_kb = 0.035;
  double crowding = 1.2;
} costs;

double multiply_time(const GemmProblem& problem, int rows, int width) {
  const double k_steps = ceil_div(problem.k * int64_t{size_of(problem.mma_a.type)}, 32);
  return costs.multiply * k_steps / 4 * rows / SmallTile::kWarpgroupRows * width;
}

}  // namespace

double small_floor(const GemmProblem& problem, int rows, int width, const Arch& arch) {
  return costs.start + multiply_time(problem, rows, width) *
                           ceil_div(problem.max_tiles(rows, width), arch.compute_units);
}

double small_microseconds(const GemmProblem& problem, const SmallPlan& plan, const Arch& arch) {
  const SmallShape& shape = plan.shape;
  const int rows = plan.schedule.tile_m;
  const int width = plan.schedule.tile_n;
  const int tiles = plan.schedule.whole_tiles;
  const int units = units_for_clusters(shape.cluster(), arch);
  const double rounds = ceil_div(tiles, units);
  const double waves = ceil_div(tiles, units * shape.per_unit);
  const double k_blocks = ceil_div(problem.k, shape.block_k);
  double multiply = multiply_time(problem, rows, width) / k_blocks;
  if (promotes(problem) && rows == SmallTile::kWarpgroupRows) multiply += costs.promote * width;
  const double receive = costs.receive_per_kb * (shape.mma_a.bytes + shape.mma_b.bytes) / 1024;
  const double fetch =
      costs.fetch_per_kb *
      (shape.mma_a.bytes / shape.cluster_n() + shape.mma_b.bytes / shape.cluster_m()) / 1024;
  const double busy = overlapped(overlapped(multiply, receive), fetch) * rounds *
                      (shape.per_unit > 1 && rounds == 1 ? costs.crowding : 1.0);
  const double issue =
      max(costs.min_block + costs.per_box * (shape.mma_a.boxes + shape.mma_b.boxes),
          shape.stages < k_blocks ? costs.latency / (shape.stages - 1) : 0.0);
  const double element = size_of(problem.mma_a.type);
  const double bytes =
      element * problem.k *
      (1.0 * problem.m * problem.mma_a.batches + 1.0 * problem.n * problem.mma_b.batches);
  const double store = costs.store_per_kb * 2 * min(rows, problem.m) * width / 1024;
  return costs.start + (shape.cluster() > 1 ? costs.cluster_start : 0.0) +
         overlapped(k_blocks * overlapped(busy, issue * waves),
                    costs.memory * bytes / arch.bytes_per_us) +
         (waves - 1) * costs.tile + store * rounds;
}

CostModel small_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
