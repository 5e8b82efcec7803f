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
constexpr double kMmaStep = 0.039;
constexpr double kMmaWarpStep = 0.31;  // the warps of one of the four schedulers take turns
constexpr double kMmaWarpStepPerToken = 0.023;
constexpr double kMmaLeastStep = 0.67;  // a trip to memory
constexpr double kCopyPerToken = 0.023;
constexpr double kRaggedStepShare = 0.6;  // half the depth, with as many scales
constexpr double kGatherPerToken = 0.2;

constexpr double kWgmmaStart = 2.2;
constexpr double kWgmmaStep = 0.37;
constexpr double kWgmmaStepPerWarp = 0.032;
constexpr double kWgmmaStepPerWarpgroupToken = 0.0058;

constexpr double kPerSharedSum = 0.17e-3;
constexpr double kJoin = 1.6;
constexpr double kJoinPerSum = 1.2e-6;

constexpr double kMemoryPerWave = 1.5;
constexpr double kBytesPerWeight = 0.516;
// With one slice, a row is read only 128 bytes at a time.
constexpr double kMmaShortRunLoss = 0.18;
constexpr double kWgmmaShortRunLoss = 0.14;

double mma_step(const Gemm4Problem& problem, const Gemm4Plan& plan, int tokens) {
  const WarpGrid warps = plan.schedule.warps;
  double multiply =
      ceil_div(warps.count(), 4) * (kMmaWarpStep + kMmaWarpStepPerToken * plan.tile_tokens);
  if (plan.method == Gemm4Method::kRaggedMma) multiply *= kRaggedStepShare;
  const bool gathers = !problem.vector_activations || problem.k % 8 != 0;
  const double copy =
      ceil_div(tokens, warps.row_warps) * (gathers ? kGatherPerToken : kCopyPerToken);
  return max(kMmaStep + multiply + copy, kMmaLeastStep);
}

double wgmma_step(const Gemm4Plan& plan) {
  const int rows = plan.schedule.group_rows;
  const double decode = kWgmmaStepPerWarp * ceil_div(rows, 16);
  const double multiply =
      kWgmmaStepPerWarpgroupToken * plan.tile_tokens * ceil_div(rows, kWgmmaRows);
  return kWgmmaStep + plan.schedule.warps.slices * (decode + multiply);
}

// Arithmetic and memory overlap, but not wholly.
double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

}  // namespace

double estimate_microseconds(const Gemm4Problem& problem, const Gemm4Plan& plan, int step_depth,
                             const Arch& arch) {
  const TileSchedule& schedule = plan.schedule;
  const int slices = schedule.warps.slices;
  const int tokens = static_cast<int>(min(problem.m, plan.tile_tokens));
  const bool wgmma = plan.uses_wgmma();
  const auto waves = static_cast<double>(ceil_div(plan.main().grid.count(), arch.compute_units));

  // A last step that only some slices take is a short one.
  const double turns = static_cast<double>(schedule.k_per_split) / step_depth / slices;
  const double steps = (turns + std::ceil(turns)) / 2;
  const double workgroup =
      (wgmma ? kWgmmaStart : kMmaStart + kMmaStartPerWarp * schedule.warps.count()) +
      steps * (wgmma ? wgmma_step(plan) : mma_step(problem, plan, tokens)) +
      kPerSharedSum * tokens * schedule.group_rows * slices;
  const double read =
      kBytesPerWeight * problem.n * problem.k * plan.main().grid.y / arch.bytes_per_us;
  const double loss = (wgmma ? kWgmmaShortRunLoss : kMmaShortRunLoss) / slices;
  const double memory = read * (1 + loss) + kMemoryPerWave * waves;
  const double partials = static_cast<double>(problem.m) * problem.n * schedule.splits;
  return overlapped(waves * workgroup, memory) +
         (plan.joins ? kJoin + kJoinPerSum * partials : 0.0);
}

}  // namespace wavefit
