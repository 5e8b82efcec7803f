#include "plan/gemm4.h"

#include "core/refusal.h"
#include "layout/row_phases.h"
#include "layout/simt_tiles.h"
#include "plan/gemm4_tiles.h"

namespace wavefit {
namespace {

// Each of these is a rule and its reason in one: null means that the rule does not apply.

const char* why_simt(const Gemm4Problem& problem, const Arch& arch) {
  if (!arch.has_mma) return "this architecture has no tensor-core 4-bit kernel";
  if (problem.type == FloatType::kFp32) return "tensor cores would round fp32 activations";
  if (!problem.aligned_weight) return "the packed bytes do not start on a 16-byte boundary";
  if (problem.k == 0) return "K is 0, so the result is the bias";
  return nullptr;
}

const char* why_ragged(const Gemm4Problem& problem) {
  if (problem.k % 64 != 0)
    return "K is not a multiple of 64, so scales are applied every 32 weights";
  if (problem.block_size < 64) return "blocks of 32 need a scale every 32 weights";
  if (!problem.vector_activations) return "rows of the activations are strided or unaligned";
  return nullptr;
}

int token_workgroups(int64_t m, int tile_tokens) {
  return static_cast<int>(lesser(ceil_div(m, tile_tokens), kMaxGridY));
}

struct SimtChoice {
  Kernel kernel;
  SimtTile tile;
};

// More rows to a warp reuse the activations more, which fp32 needs, but leave fewer workgroups.
SimtChoice choose_simt(const Gemm4Problem& problem, const Arch& arch) {
  const bool single = problem.m == 1;
  if (problem.type == FloatType::kFp32) {
    const int64_t rows_per_unit = problem.n * ceil_div(problem.m, 4) / arch.compute_units;
    if (single && rows_per_unit >= 96) return {Kernel::gemm4_simt_m1_n8_fp32, {8, 1}};
    if (single && rows_per_unit >= 24) return {Kernel::gemm4_simt_m1_n4_fp32, {4, 1}};
    if (rows_per_unit >= 24) return {Kernel::gemm4_simt_m4_n4_fp32, {4, 4}};
  }
  if (single) return {for_type(Kernel::gemm4_simt_m1_n1_bf16, problem.type), {1, 1}};
  return {for_type(Kernel::gemm4_simt_m4_n1_bf16, problem.type), {1, 4}};
}

Gemm4Plan plan_simt(const Gemm4Problem& problem, const Arch& arch) {
  const SimtChoice choice = choose_simt(problem, arch);
  Gemm4Plan plan;
  plan.phases = phase_count(problem.n, problem.k, kChunkElements);
  plan.tile_tokens = choice.tile.tokens;
  plan.schedule.group_rows = SimtTile::kWarps * choice.tile.rows;
  const int groups = ceil_div(ceil_div(problem.n, plan.phases), plan.schedule.group_rows);
  plan.add({.kernel = choice.kernel,
            .grid = {groups * plan.phases, token_workgroups(problem.m, plan.tile_tokens)},
            .threads = {SimtTile::kThreads},
            .shared_bytes = NibbleTables::kBytes});
  return plan;
}

Gemm4Plan plan_untransposed(const Gemm4Problem& problem) {
  using Tile = UntransposedTile;
  Gemm4Plan plan;
  plan.method = Gemm4Method::kUntransposed;
  plan.tile_tokens = Tile::kTokens;
  plan.schedule.group_rows = Tile::kColumns;
  plan.add(
      {.kernel = for_type(Kernel::gemm4_untransposed_bf16, problem.type),
       .grid = {ceil_div(problem.n, Tile::kColumns), token_workgroups(problem.m, Tile::kTokens)},
       .threads = {Tile::kThreads},
       .shared_bytes = Tile::kSharedBytes});
  return plan;
}

void explain_tiles(Explanation& text, const Gemm4Problem& problem, const Gemm4Plan& plan,
                   const Arch& arch) {
  const TileSchedule& schedule = plan.schedule;
  text.parameters.insert(text.parameters.end(), {{"row_warps", schedule.warps.row_warps},
                                                 {"slices", schedule.warps.slices},
                                                 {"splits", schedule.splits},
                                                 {"stages", schedule.stages}});
  text.reasons.push_back(concat("16-bit activations go to the tensor cores, and ",
                                plan.method == Gemm4Method::kWgmma ? "wgmma" : "mma.sync",
                                " with this tile has the least estimated time"));
  if (const char* reason = why_ragged(problem)) text.reasons.emplace_back(reason);
  const int64_t workgroups = plan.launches[0].grid.count();
  text.reasons.push_back(concat("workgroups of ", schedule.group_rows, " weight rows fill ",
                                100 * workgroups / round_up(workgroups, arch.compute_units),
                                "% of ", ceil_div(workgroups, arch.compute_units), " x ",
                                arch.compute_units, " compute units"));
  if (schedule.splits > 1) {
    text.reasons.push_back(concat("N is too small to fill the card with tall tiles, so K is split ",
                                  schedule.splits, " ways and a second kernel adds the parts"));
  }
  if (problem.batch_invariant) {
    text.reasons.emplace_back("batch_invariant fixes the order of the sums for every M");
  }
}

}  // namespace

Gemm4Plan plan_gemm4(const Gemm4Problem& problem, const Arch& arch) {
  if (!arch.is_gpu() || problem.m == 0 || problem.n == 0) return {};
  if (!problem.transpose) return plan_untransposed(problem);
  if (why_simt(problem, arch) != nullptr) return plan_simt(problem, arch);
  return plan_gemm4_tiles(problem, arch, why_ragged(problem) != nullptr);
}

Explanation explain_gemm4(const Gemm4Problem& problem, const Arch& arch) {
  const Gemm4Plan plan = plan_gemm4(problem, arch);
  Explanation text = outline(plan, arch, "gemm4");
  if (plan.launch_count == 0) return text;
  text.parameters = {
      {"tile_m", plan.tile_tokens}, {"tile_n", plan.schedule.group_rows}, {"phases", plan.phases}};
  if (plan.method == Gemm4Method::kUntransposed) {
    text.reasons.emplace_back("an untransposed weight has one kernel, which is not tuned");
  } else if (plan.method == Gemm4Method::kSimt) {
    text.reasons.emplace_back(why_simt(problem, arch));
  } else {
    explain_tiles(text, problem, plan, arch);
  }
  if (plan.phases > 1) {
    text.reasons.push_back(
        concat("rows start at ", plan.phases,
               " different offsets within 16 bytes, so each workgroup takes rows "
               "that share one"));
  }
  return text;
}

}  // namespace wavefit
