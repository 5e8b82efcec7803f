#include "plan/gemm_fp32.h"

#include "layout/simt_tiles.h"

namespace wavefit {
namespace {

constexpr int64_t kMostScalesForAll = 8192;  // that every workgroup reads for itself
constexpr int kMostParts = 256;

Launch launch_of(Kernel kernel, int64_t across, int batches, const Arch& arch) {
  const int64_t most = arch.most_workgroups(Fp32Tile::kThreads) / batches;
  return {kernel,
          {static_cast<int>(clamped(across, 1, most)), batches},
          {Fp32Tile::kThreads},
          Fp32Tile::kSharedBytes};
}

}  // namespace

int64_t Fp32Plan::reserve_in(Plan& plan) const {
  const int64_t start = round_up(plan.workspace_bytes, kWorkspaceAlignment);
  if (maxima_bytes + addend_bytes > 0) plan.reserve_workspace(start + maxima_bytes + addend_bytes);
  if (plan.launch_count == 0) plan.add(multiply);
  return start;
}

std::optional<Fp32Plan> plan_fp32_gemm(const GemmProblem& problem, const Fp32Details& details,
                                       const Arch& arch) {
  const bool follows_fp16 =
      problem.four_bit && problem.type == FloatType::kFp16 && problem.depth > 0;
  if (!arch.is_gpu() || problem.rows == 0 || problem.columns == 0 || problem.batches == 0 ||
      (!follows_fp16 && problem.type != FloatType::kFp32))
    return {};
  const bool ragged = problem.ragged != Ragged::kNone;
  // A group may well have four times the mean.
  const int64_t tokens =
      lesser(ceil_div(int64_t{problem.columns} * 4, ragged ? problem.batches : 4), problem.columns);
  int64_t tiles = ceil_div(problem.rows, Fp32Tile::kSide) * ceil_div(tokens, Fp32Tile::kSide);
  Fp32Plan plan;
  if (!follows_fp16) {
    plan.multiply =
        launch_of(Kernel::gemm_4bit_fp32, tiles, problem.batches + (ragged ? 1 : 0), arch);
    return plan;
  }
  tiles = lesser(tiles, arch.compute_units / problem.batches);  // as it seldom has work to do
  plan.multiply = launch_of(Kernel::gemm_4bit_fp32, tiles, problem.batches, arch);
  const int64_t scales = int64_t{problem.rows} * problem.depth / details.scale_elements;
  if (scales > kMostScalesForAll) {
    const int64_t parts = lesser(ceil_div(scales, kMostScalesForAll / 4), kMostParts);
    plan.find_scales = launch_of(Kernel::gemm_largest_scales, parts, problem.batches, arch);
    plan.maxima_bytes = round_up(4 * plan.find_scales->grid.count(), kWorkspaceAlignment);
  }
  plan.addend_bytes = int64_t{details.addend_bytes} * problem.rows * problem.columns *
                      (ragged ? 1 : problem.batches);
  return plan;
}

}  // namespace wavefit
