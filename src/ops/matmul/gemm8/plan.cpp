#include "ops/matmul/gemm8/plan.h"

#include "ops/matmul/gemm8/config.h"
#include "ops/matmul/gemm8/instances.h"

namespace wavefit {
namespace {

using Tile = Gemm8Tile;

constexpr Instance<ElementType> kInstances[] = {WF_KERNELS_gemm8(WF_INSTANCE)};

// Of each strip. More would delay the first loads of the workgroups that start late.
constexpr int kPrefetchBytes = 16384;

}  // namespace

std::optional<Gemm8Plan> plan_gemm8(const MatmulProblem& problem, const Arch& arch) {
  const OperandForm& tokens = problem.mma_a;
  const char* kernel = kernel_for(kInstances, tokens.type);
  const int strips = ceil_div(problem.n, Tile::kRows);
  // With fewer strips than half the units, only split-K keeps memory busy.
  if (!arch.target.has_mma() || problem.op != MatmulOp::kScaled || kernel == nullptr ||
      problem.mma_b.type != tokens.type || !problem.mma_b.preshuffled ||
      problem.scale_kind != ScaleKind::kPerRow || problem.m < 1 || problem.m > Tile::kTokens ||
      !tokens.aligned || tokens.major != Major::kK || problem.k % 16 != 0 ||
      2 * strips < arch.compute_units || problem.options.batch_invariant ||
      problem.options.always_check)
    return std::nullopt;

  Gemm8Plan plan;
  const int warps = min(ceil_div(problem.k, Tile::kBlockK), Tile::kMaxWarps);
  plan.prefetch_bytes = static_cast<int>(min(int64_t{problem.k} * Tile::kRows, kPrefetchBytes));
  plan.add(Role::kMain, {kernel, {strips}, {32 * warps}, warps * Tile::kWarpBytes});
  return plan;
}

Explanation explain_gemm8(const Gemm8Plan& plan, const Arch& arch) {
  Explanation text = outline(plan, arch, "scaled");
  text.parameters = {
      {"tile_m", Tile::kTokens}, {"tile_n", Tile::kRows}, {"slices", plan.main().threads.x / 32}};
  text.reasons = {
      "with so few tokens memory is the limit, so small workgroups read the preshuffled weight "
      "straight into registers"};
  return text;
}

void launch_gemm8(Gpu& gpu, const Gemm8Plan& plan, const ScaledMatmul& matmul,
                  const Submission& submission) {
  gpu.launch(plan.main(), Gemm8Params{matmul.transposed(), plan.prefetch_bytes}, submission);
}

}  // namespace wavefit
