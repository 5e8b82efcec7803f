#include "ops/matmul/gemm4/cost.h"

#include <cmath>

#include "ops/matmul/gemm4/wgmma_config.h"

namespace wavefit {
namespace {

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  double mma_start = 1.7;
  double mma_start_per_warp = 0.144;
  double mma_block = 0.253;
  double mma_warp_block = 0.233;  // the warps of one of the four schedulers take turns
  double mma_warp_block_per_token = 0.0243;
  double mma_min_block = 0.663;  // a trip to memory
  double copy_per_token = 0.0333;
  double ragged_block_share = 0.6;  // half the K block, with as many scales
  double gather_per_token = 0.2;
  double wgmma_start = 3.12;
  double wgmma_block = 0.459;
  double wgmma_block_per_warp = 0.0299;
  double wgmma_block_per_warpgroup_token = 0.00621;
  double per_accumulator = 0.00012;
  double reduce_start = 1.17;
  double reduce_per_partial = 3.03e-06;
  double memory_per_wave = 2.0;
  // With one slice, a row is read only 128 bytes at a time.
  double mma_short_read_loss = 0.214;
  double wgmma_short_read_loss = 0.138;
  double near_rows_k = 3080.0;  // halves wgmma's loss, since shorter rows lie closer together
} costs;

double mma_block_time(const Gemm4Problem& problem, const Gemm4Plan& plan, int tokens, int block_k,
                      const Arch& arch) {
  const WarpGrid warps = plan.schedule.warps;
  double multiply = ceil_div(warps.count(), 4) *
                    (costs.mma_warp_block + costs.mma_warp_block_per_token * plan.tile_tokens);
  if (plan.method == Gemm4Method::kRaggedMma) multiply *= costs.ragged_block_share;
  // Most cards' tensor cores are slower than those that the constants are for.
  const double flops = 2.0 * round_up(warps.count(), 4) * 32 * plan.tile_tokens * block_k;
  multiply = max(multiply, flops / arch.unit_flops_per_us);
  const bool gathers = !problem.vector_activations || problem.k % 8 != 0;
  const double copy =
      ceil_div(tokens, warps.row_warps) * (gathers ? costs.gather_per_token : costs.copy_per_token);
  return max(costs.mma_block + multiply + copy, costs.mma_min_block);
}

double wgmma_block_time(const Gemm4Plan& plan) {
  const int rows = plan.schedule.tile_rows;
  const double decode = costs.wgmma_block_per_warp * ceil_div(rows, 16);
  const double multiply =
      costs.wgmma_block_per_warpgroup_token * plan.tile_tokens * ceil_div(rows, kWgmmaRows);
  return costs.wgmma_block + plan.schedule.warps.slices * (decode + multiply);
}

}  // namespace

double estimate_microseconds(const Gemm4Problem& problem, const Gemm4Plan& plan, int block_k,
                             const Arch& arch) {
  const TileSchedule& schedule = plan.schedule;
  const int slices = schedule.warps.slices;
  const int tokens = plan.tokens_held(problem.m);
  const bool wgmma = plan.uses_wgmma();
  const auto waves = static_cast<double>(ceil_div(plan.main().grid.count(), arch.compute_units));

  // A last round in which only some slices have a K block counts for less.
  const double weights = problem.gated ? 2 : 1;
  const double rounds = weights * schedule.k_per_split / block_k / slices;
  const double k_blocks = (rounds + std::ceil(rounds)) / 2;
  const double workgroup =
      (wgmma ? costs.wgmma_start
             : costs.mma_start + costs.mma_start_per_warp * schedule.warps.count()) +
      k_blocks *
          (wgmma ? wgmma_block_time(plan) : mma_block_time(problem, plan, tokens, block_k, arch)) +
      costs.per_accumulator * tokens * schedule.tile_rows * slices;
  const double read =
      0.516 * weights * problem.n * problem.k * plan.main().grid.y / arch.bytes_per_us;
  const double loss =
      (wgmma ? costs.wgmma_short_read_loss * problem.k / (problem.k + costs.near_rows_k)
             : costs.mma_short_read_loss) *
      weights / slices;
  const double memory = read * (1 + loss) + costs.memory_per_wave * waves;
  const double partials = static_cast<double>(problem.m) * problem.n * schedule.splits;
  return overlapped(waves * workgroup, memory) +
         (plan.reduces ? costs.reduce_start + costs.reduce_per_partial * partials : 0.0);
}

CostModel gemm4_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
