// The constants are microseconds on an H100. They were fitted to the times of 4210 schedules of 19
// layer shapes at M = 1, 8, 16, 32 and 64. On those, the plan that they choose is 0.6% slower than
// the best on average, and 12% at worst. The ragged kernel's two are estimates. Other cards use the
// same constants with their own compute units and bandwidth.
#include "ops/matmul/gemm4/cost.h"

#include <cmath>

#include "ops/matmul/gemm4/wgmma_config.h"

namespace wavefit {
namespace {

constexpr double kMmaStart = 0.72;
constexpr double kMmaStartPerWarp = 0.2;
constexpr double kMmaBlock = 0.039;
constexpr double kMmaWarpBlock = 0.31;  // the warps of one of the four schedulers take turns
constexpr double kMmaWarpBlockPerToken = 0.023;
constexpr double kMmaMinBlock = 0.67;  // a trip to memory
constexpr double kCopyPerToken = 0.023;
constexpr double kRaggedBlockShare = 0.6;  // half the K block, with as many scales
constexpr double kGatherPerToken = 0.2;

constexpr double kWgmmaStart = 2.2;
constexpr double kWgmmaBlock = 0.37;
constexpr double kWgmmaBlockPerWarp = 0.032;
constexpr double kWgmmaBlockPerWarpgroupToken = 0.0058;

constexpr double kPerAccumulator = 0.17e-3;
constexpr double kReduceStart = 1.6;
constexpr double kReducePerPartial = 1.2e-6;

constexpr double kMemoryPerWave = 1.5;
constexpr double kBytesPerWeight = 0.516;
// With one slice, a row is read only 128 bytes at a time.
constexpr double kMmaShortReadLoss = 0.18;
constexpr double kWgmmaShortReadLoss = 0.14;

double mma_block_time(const Gemm4Problem& problem, const Gemm4Plan& plan, int tokens) {
  const WarpGrid warps = plan.schedule.warps;
  double multiply =
      ceil_div(warps.count(), 4) * (kMmaWarpBlock + kMmaWarpBlockPerToken * plan.tile_tokens);
  if (plan.method == Gemm4Method::kRaggedMma) multiply *= kRaggedBlockShare;
  const bool gathers = !problem.vector_activations || problem.k % 8 != 0;
  const double copy =
      ceil_div(tokens, warps.row_warps) * (gathers ? kGatherPerToken : kCopyPerToken);
  return max(kMmaBlock + multiply + copy, kMmaMinBlock);
}

double wgmma_block_time(const Gemm4Plan& plan) {
  const int rows = plan.schedule.tile_rows;
  const double decode = kWgmmaBlockPerWarp * ceil_div(rows, 16);
  const double multiply =
      kWgmmaBlockPerWarpgroupToken * plan.tile_tokens * ceil_div(rows, kWgmmaRows);
  return kWgmmaBlock + plan.schedule.warps.slices * (decode + multiply);
}

// Arithmetic and memory overlap, but not wholly.
double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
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
      (wgmma ? kWgmmaStart : kMmaStart + kMmaStartPerWarp * schedule.warps.count()) +
      k_blocks * (wgmma ? wgmma_block_time(plan) : mma_block_time(problem, plan, tokens)) +
      kPerAccumulator * tokens * schedule.tile_rows * slices;
  const double read =
      kBytesPerWeight * weights * problem.n * problem.k * plan.main().grid.y / arch.bytes_per_us;
  const double loss = (wgmma ? kWgmmaShortReadLoss : kMmaShortReadLoss) * weights / slices;
  const double memory = read * (1 + loss) + kMemoryPerWave * waves;
  const double partials = static_cast<double>(problem.m) * problem.n * schedule.splits;
  return overlapped(waves * workgroup, memory) +
         (plan.reduces ? kReduceStart + kReducePerPartial * partials : 0.0);
}

}  // namespace wavefit
