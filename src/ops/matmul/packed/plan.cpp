#include "ops/matmul/packed/plan.h"

#include <numeric>

#include "core/error.h"
#include "ops/matmul/packed/cost.h"
#include "ops/matmul/packed/instances.h"

namespace wavefit {
namespace {

constexpr Instance<PackedVariant> kMma[] = {WF_KERNELS_packed_mma(WF_INSTANCE)};
constexpr Instance<FloatType> kSimt[] = {WF_PACKED_SIMT(WF_INSTANCE)};
constexpr int kMaxTokens = 32;

bool uses_mma(FloatType type, const Arch& arch) {
  return arch.target.has_mma() && type != FloatType::kFp32;
}

// An expert may well have twice the mean.
int tile_tokens(const PackedProblem& problem, const Arch& arch) {
  if (!uses_mma(problem.type, arch)) return StripTile::kSimtTokens;
  const int tokens =
      problem.ragged ? min(ceil_div(2 * problem.m, problem.batches), problem.m) : problem.m;
  return tokens <= 8 ? 8 : tokens <= 16 ? 16 : kMaxTokens;
}

// An upper bound for any offsets. It includes the tiles past the last offset.
int64_t token_tiles(const PackedProblem& problem, int tokens) {
  const int64_t tiles = ceil_div(problem.m, tokens);
  return problem.ragged ? min(tiles + problem.batches, problem.m) : tiles * problem.batches;
}

PackedPlan plan_with(const PackedProblem& problem, int tokens, int row_warps, int slices,
                     const Arch& arch) {
  PackedPlan plan;
  plan.slices = slices;
  plan.gated = problem.gated;
  plan.on_tensor_cores = uses_mma(problem.type, arch);
  plan.stage = PackedStageMap::of(problem.format, min(problem.m, tokens));
  plan.warp_bytes = max(plan.on_tensor_cores ? StripTile::kStages * plan.stage.bytes : 0,
                        tokens * StripTile::kTokenBytes);
  GemmSchedule& schedule = plan.schedule;
  schedule.tile_m = row_warps * (problem.gated ? packed::kStripRows : StripTile::kRows);
  schedule.tile_n = schedule.granule = tokens;
  for (const int rows : problem.n) schedule.tiles_m += ceil_div(rows, schedule.tile_m);
  schedule.tiles_n = ceil_div(problem.m, tokens);
  plan.add(Role::kMain,
           {.kernel = plan.on_tensor_cores
                          ? kernel_for(kMma, {problem.type, problem.format.code, tokens})
                          : kernel_for(kSimt, problem.type),
            .grid = {schedule.tiles_m, static_cast<int>(token_tiles(problem, tokens))},
            .threads = {32, slices, row_warps},
            .shared_bytes = row_warps * slices * plan.warp_bytes});
  return plan;
}

}  // namespace

PackedProblem packed_problem(const MatmulProblem& gemm) {
  return {.m = gemm.n,
          .n = {gemm.m},
          .k = gemm.k,
          .batches = gemm.batches,
          .type = gemm.type,
          .format = gemm.packed.value_or(PackedFormat()),
          .ragged = gemm.ragged != Ragged::kNone,
          .gated = false};
}

bool has_small_m(const MatmulProblem& gemm, const Arch& arch) {
  if (!gemm.packed || !gemm.transpose || !arch.is_gpu() || gemm.n == 0) return false;
  const PackedProblem problem = packed_problem(gemm);
  const bool has_loop = arch.has_wgmma && gemm.type != FloatType::kFp32;
  // It keeps one order of accumulation only by keeping every M on one kernel.
  if (gemm.options.batch_invariant || gemm.options.always_check) return false;
  // Up to these counts of tokens, it is quicker to read the weight again for every few of them.
  const int simt_limit = gemm.type == FloatType::kFp32 ? StripTile::kSimtTokens : 16;
  const int limit = has_loop ? 16 : uses_mma(gemm.type, arch) ? 4 * kMaxTokens : simt_limit;
  const int64_t tiles = token_tiles(problem, tile_tokens(problem, arch));
  return gemm.n <= int64_t{limit} * (problem.ragged ? gemm.batches : 1) && tiles <= kMaxGridY &&
         tiles * ceil_div(gemm.m, packed::kStripRows) <=
             arch.max_workgroups(32 * StripTile::max_warps(0));
}

std::optional<PackedProblem> small_packed_problem(const MatmulProblem& gemm, const Arch& arch) {
  return has_small_m(gemm, arch) ? std::optional(packed_problem(gemm)) : std::nullopt;
}

std::optional<PackedProblem> merged_packed_problem(std::span<const MatmulProblem> gemms, bool gated,
                                                   const Arch& arch) {
  PackedProblem merged = packed_problem(gemms[0]);
  if (gemms.size() == 1 || merged.format.has_order || !has_whole_octets(gemms[0]))
    return std::nullopt;
  merged.gated = gated;
  for (size_t i = 0; i < gemms.size(); ++i) {
    if (gemms[i].packed != merged.format || !has_small_m(gemms[i], arch)) return std::nullopt;
    if (!gated) merged.n.at(i) = gemms[i].m;
  }
  return merged;
}

PackedPlan search_packed(const PackedProblem& problem, const Arch& arch, Chooser& chooser) {
  const int tokens = tile_tokens(problem, arch);
  PackedPlan best;
  for (int row_warps = 1; row_warps <= StripTile::max_warps(tokens); ++row_warps) {
    for (int slices = 1; slices * row_warps <= StripTile::max_warps(tokens); ++slices) {
      // A wave of 64 is two warps.
      if (slices * row_warps * 32 % arch.target.wave_size != 0) continue;
      const PackedPlan plan = plan_with(problem, tokens, row_warps, slices, arch);
      if (plan.main().shared_bytes > arch.shared_bytes) break;
      if (chooser.prefers(plan.main().kernel, {{"row_warps", row_warps}, {"slices", slices}},
                          [=] { return packed_microseconds(problem, plan, arch); }))
        best = plan;
    }
  }
  return best;
}

PackedPlan plan_packed(const PackedProblem& problem, const Arch& arch) {
  return tuned(problem, arch,
               [&](Chooser& chooser) { return search_packed(problem, arch, chooser); });
}

Explanation explain_packed(const PackedPlan& plan, const Arch& arch) {
  Explanation text = outline(plan, arch, "gemm4");
  text.parameters = {{"tile_m", plan.schedule.tile_n},
                     {"tile_n", plan.schedule.tile_m},
                     {"row_warps", plan.main().threads.z},
                     {"slices", plan.slices}};
  text.reasons.emplace_back(
      "with so few tokens memory is the limit, so each warp streams its own rows of the weight");
  text.reasons.emplace_back(plan.on_tensor_cores
                                ? "masks and shifts decode it for mma.sync, with no table"
                                : "plain multiply-adds take it, in fp32");
  return text;
}

TuningKey tuning_key(const PackedProblem& problem, const Arch& arch) {
  const bool grouped = problem.ragged || problem.batches > 1;
  Detail detail;
  detail.add_if(true, name_of(problem.format.code));
  detail.add_if(grouped, "groups=", problem.batches);
  detail.add_if(true, "streamed");
  detail.add_if(problem.gated || problem.n[1] > 0, problem.gated ? "swiglu" : "merged");
  return {arch.name,
          arch.compute_units,
          tuning_op(problem),
          name_of(element_type(problem.type)),
          {problem.m, std::reduce(problem.n.begin(), problem.n.end()), problem.k},
          detail.text()};
}

}  // namespace wavefit
