#include "ops/matmul/fp32/plan.h"

#include "ops/matmul/fp32/params.h"

namespace wavefit {
namespace {

constexpr int64_t kMaxScalesForAll = 8192;  // that every workgroup reads for itself
constexpr int kMaxSplits = 256;

Launch launch_of(const char* kernel, int64_t grid_x, int batches, const Arch& arch) {
  const int64_t limit = arch.max_workgroups(Fp32Tile::kThreads) / batches;
  return {kernel,
          {static_cast<int>(clamp(grid_x, 1, limit)), batches},
          {Fp32Tile::kThreads},
          Fp32Tile::kSharedBytes};
}

}  // namespace

Plan plan_fp32_gemm(const MatmulProblem& problem, const Arch& arch) {
  const bool follows_fp16 = problem.is_4_bit() && problem.type == FloatType::kFp16 && problem.k > 0;
  if (!arch.is_gpu() || problem.m == 0 || problem.n == 0 || problem.batches == 0 ||
      (!follows_fp16 && problem.type != FloatType::kFp32))
    return {};
  const bool ragged = problem.ragged != Ragged::kNone;
  // A group may well have four times the mean.
  const int64_t tokens =
      min(ceil_div(int64_t{problem.n} * 4, ragged ? problem.batches : 4), problem.n);
  int64_t tiles = ceil_div(problem.m, Fp32Tile::kSide) * ceil_div(tokens, Fp32Tile::kSide);
  const char* kernel = problem.packed ? "gemm_packed_fp32" : "gemm_4bit_fp32";
  Plan plan;
  if (!follows_fp16) {
    plan.add(Role::kMain, launch_of(kernel, tiles, problem.batches + (ragged ? 1 : 0), arch));
    return plan;
  }
  tiles = min(tiles, arch.compute_units / problem.batches);  // as it seldom has work to do
  plan.add(Role::kMain, launch_of(kernel, tiles, problem.batches, arch));
  const WeightFormat format = problem.format.value_or(WeightFormat());
  const int64_t scales =
      int64_t{problem.m} * problem.k / format.group_size / (format.nested ? kNestedBlocks : 1);
  if (!problem.packed && scales > kMaxScalesForAll) {
    const int64_t splits = min(ceil_div(scales, kMaxScalesForAll / 4), kMaxSplits);
    const Launch launch = launch_of("gemm_largest_scales", splits, problem.batches, arch);
    plan.add(Role::kPrepareA, launch, round_up(4 * launch.grid.count(), kWorkspaceAlignment));
  }
  if (problem.accumulate) {
    const int64_t outputs = int64_t{problem.m} * problem.n * (ragged ? 1 : problem.batches);
    plan.add(Role::kPrepareOut, plan.main(), outputs * size_of(problem.out_type));
  }
  return plan;
}

}  // namespace wavefit
