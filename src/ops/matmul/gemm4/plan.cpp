#include "ops/matmul/gemm4/plan.h"

#include "core/error.h"
#include "ops/common/striding.h"
#include "ops/matmul/common/matmul.h"
#include "ops/matmul/gemm4/instances/merged.h"
#include "ops/matmul/gemm4/instances/simt.h"
#include "ops/matmul/gemm4/row_alignment.h"
#include "ops/matmul/gemm4/search.h"
#include "ops/matmul/gemm4/wgmma_config.h"

namespace wavefit {
namespace {

// Each of these gives the reason why its rule applies, or null if it does not.

const char* why_simt(const Gemm4Problem& problem, const Arch& arch) {
  if (!arch.target.has_mma()) return "this architecture has no tensor-core 4-bit kernel";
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

// On RDNA3 and RDNA4, bitsandbytes found its kernel of this shape up to 3.5 times slower with such
// a grid, for no known reason. One more workgroup, which finds no rows, cured it.
bool wants_extra_workgroup(int grid_x, const Gemm4Problem& problem, const Arch& arch) {
  const bool enabled = problem.extra_workgroup == 0 ? arch.resonates : problem.extra_workgroup > 0;
  return enabled && grid_x >= 512 && grid_x % 256 == 0;
}

constexpr Instance<Gemm4Variant> kSimt[] = {WF_GEMM4_SIMT(WF_INSTANCE) WF_KERNELS_gemm4_simt_tall(
    WF_INSTANCE) WF_KERNELS_gemm4_merged_simt(WF_INSTANCE)};
constexpr Instance<FloatType> kUntransposed[] = {WF_GEMM4_UNTRANSPOSED(WF_INSTANCE)};

// More rows to a warp reuse the activations more, which fp32 needs, but leave fewer workgroups.
SimtTile choose_simt(const Gemm4Problem& problem, const Arch& arch) {
  const int tokens = problem.m == 1 ? 1 : 4;
  // The cure for a resonant grid is known only for four rows to a workgroup.
  if (problem.type != FloatType::kFp32 || arch.resonates || problem.is_merged()) return {1, tokens};
  const int64_t rows_per_unit = problem.n * ceil_div(problem.m, 4) / arch.compute_units;
  if (tokens == 1 && rows_per_unit >= 96) return {8, 1};
  return {rows_per_unit >= 24 ? 4 : 1, tokens};
}

Gemm4Plan plan_simt(const Gemm4Problem& problem, const Arch& arch) {
  const SimtTile tile = choose_simt(problem, arch);
  Gemm4Plan plan;
  plan.classes = class_count(problem.n, problem.k, kChunkElements);
  plan.tile_tokens = tile.tokens;
  plan.schedule.tile_rows = SimtTile::kWarps * tile.rows;
  const int row_tiles = problem.row_tiles(plan.schedule.tile_rows, plan.classes);
  if (problem.gated) plan.up_table = CodeTables::kBytes;
  plan.has_extra_workgroup = wants_extra_workgroup(row_tiles * plan.classes, problem, arch);
  const int grid_x = row_tiles * plan.classes + (plan.has_extra_workgroup ? 1 : 0);
  plan.add(Role::kMain, {.kernel = kernel_for(kSimt, {problem.type, Gemm4Method::kSimt, tile.tokens,
                                                      tile.rows, problem.is_merged()}),
                         .grid = striding_grid(grid_x, ceil_div(problem.m, plan.tile_tokens),
                                               SimtTile::kThreads, arch),
                         .threads = {SimtTile::kThreads},
                         .shared_bytes = plan.up_table + CodeTables::kBytes});
  return plan;
}

Gemm4Plan plan_untransposed(const Gemm4Problem& problem, const Arch& arch) {
  using Tile = UntransposedTile;
  Gemm4Plan plan;
  plan.method = Gemm4Method::kUntransposed;
  plan.tile_tokens = Tile::kTokens;
  plan.schedule.tile_rows = Tile::kColumns;
  plan.add(Role::kMain,
           {.kernel = kernel_for(kUntransposed, problem.type),
            .grid = striding_grid(ceil_div(problem.n, Tile::kColumns),
                                  ceil_div(problem.m, Tile::kTokens), Tile::kThreads, arch),
            .threads = {Tile::kThreads},
            .shared_bytes = Tile::kSharedBytes});
  return plan;
}

// Every wave of small-M workgroups pays a start-up cost, which the persistent main loop pays once.
// The main loop loses more than that in shifting unaligned rows, unless a class has few rows.
bool small_m_is_faster(const Gemm4Problem& experts, const Arch& arch) {
  constexpr int kMaxMeanTokens = 8;
  constexpr int kMinClassRows = 64;
  if (experts.m > kMaxMeanTokens * int64_t{experts.experts}) return false;
  const int classes = class_count(experts.n, experts.k, kWgmmaGroupK);
  const int class_rows = ceil_div(experts.n, classes);
  const int64_t min_workgroups =
      min(experts.m, experts.experts) * classes * ceil_div(class_rows, 16 * kWgmmaConsumerWarps);
  return min_workgroups <= arch.compute_units ||
         (experts.k % kChunkElements != 0 && class_rows >= kMinClassRows);
}

void explain_tiles(Explanation& text, const Gemm4Problem& problem, const Gemm4Plan& plan,
                   const Arch& arch) {
  const TileSchedule& schedule = plan.schedule;
  text.parameters.insert(text.parameters.end(), {{"row_warps", schedule.warps.row_warps},
                                                 {"slices", schedule.warps.slices},
                                                 {"splits", schedule.splits},
                                                 {"stages", schedule.stages}});
  text.reasons.push_back(concat(
      "16-bit activations go to the tensor cores, and ", plan.uses_wgmma() ? "wgmma" : "mma.sync",
      plan.tuned_by == nullptr ? " with this tile has the least estimated time"
                               : " multiplies them"));
  if (plan.method == Gemm4Method::kRaggedMma) text.reasons.emplace_back(why_ragged(problem));
  if (plan.has(Role::kPrepareB)) {
    text.reasons.emplace_back(
        "a first kernel copies the activations, shifted to match each weight row's alignment");
  }
  if (problem.experts > 0) {
    text.reasons.emplace_back(
        "each expert has few tokens, so a workgroup finds its tokens and reads some weight rows");
    return;
  }
  const int64_t workgroups = plan.main().grid.count();
  text.reasons.push_back(concat("workgroups of ", schedule.tile_rows, " weight rows fill ",
                                100 * workgroups / round_up(workgroups, arch.compute_units),
                                "% of ", ceil_div(workgroups, arch.compute_units), " x ",
                                arch.compute_units, " compute units"));
  if (schedule.splits > 1) {
    text.reasons.push_back(concat("N is too small to fill the card with tall tiles, so K is split ",
                                  schedule.splits,
                                  " ways and a second kernel reduces the partials"));
  } else if (plan.reduces) {
    text.reasons.emplace_back("a second kernel puts the rows back in order");
  }
  if (problem.batch_invariant) {
    text.reasons.emplace_back("batch_invariant fixes the accumulation order for every M");
  }
}

bool takes_experts(const MatmulProblem& gemm, const Arch& arch) {
  if (!gemm.is_4_bit() || gemm.type == FloatType::kFp32 || gemm.ragged != Ragged::kN ||
      gemm.accumulate || gemm.out_type != gemm.type || !gemm.aligned_weight ||
      gemm.options.always_check || !gemm.transpose || gemm.n == 0 || gemm.k > kMaxGemm4Extent ||
      gemm.batches > kMaxExperts || int64_t{gemm.batches} * gemm.m > kMaxGemm4Extent)
    return false;
  const Gemm4Problem problem = gemm4_problem(gemm);
  return fits_unaligned(problem, arch) && small_m_is_faster(problem, arch);
}

}  // namespace

Gemm4Problem gemm4_problem(const MatmulProblem& gemm) {
  return {.m = gemm.n,
          .n = gemm.m,
          .k = gemm.k,
          .block_size = gemm.format.value_or(WeightFormat()).group_size,
          .type = gemm.type,
          .transpose = gemm.transpose,
          .batch_invariant = gemm.options.batch_invariant,
          .extra_workgroup = gemm.extra_workgroup,
          .aligned_weight = gemm.aligned_weight,
          .vector_activations = gemm.vector_activations,
          .experts = gemm.op == MatmulOp::kGrouped ? gemm.batches : 0};
}

const char* why_main_loops(const MatmulProblem& gemm, const Arch& arch) {
  const Gemm4Problem problem = gemm4_problem(gemm);
  // Up to these counts of tokens, it is quicker to read the weight again for every few of them.
  constexpr int kMaxForTensorCores = 64;
  constexpr int kMaxForSimt = 8;
  constexpr int kMaxForSimtBesidePanels = 16;
  constexpr int kMaxPanelK = 1 << 19;  // past this, 8 rows and 8 tokens overflow the workspace
  constexpr int kMaxUntransposedFp32 = 2;
  if (!arch.is_gpu() || problem.m == 0 || problem.n == 0 || problem.k == 0 ||
      problem.m > kMaxExtent)
    return nullptr;
  if (problem.type == FloatType::kFp32) {
    const bool has_many = problem.m > (problem.transpose ? kMaxForSimt : kMaxUntransposedFp32);
    return has_many && !problem.batch_invariant ? "with this many tokens arithmetic is the limit, "
                                                  "so tiles decode each weight once for many"
                                                : nullptr;
  }
  const bool on_tensor_cores = problem.transpose && why_simt(problem, arch) == nullptr;
  const int stored_row = problem.transpose ? problem.k : problem.n;
  const bool decodes_in_loop = problem.aligned_weight && stored_row % kChunkElements == 0;
  const bool copies = !decodes_in_loop || problem.k % 8 != 0;
  if (copies && problem.k > kMaxPanelK) return nullptr;
  if (decodes_in_loop && !problem.transpose)
    return "only the GEMM's main loops take an untransposed weight to the tensor cores";
  if (problem.batch_invariant) {
    return decodes_in_loop && (!on_tensor_cores || (arch.has_wgmma && problem.k <= kMaxPanelK))
               ? "batch_invariant keeps every M on the GEMM's main loops"
               : nullptr;
  }
  if (arch.has_wgmma && !decodes_in_loop) {
    // The mma.sync kernels gather activations that the rows' offsets leave unaligned.
    int limit = !on_tensor_cores ? 0 : problem.k % 8 != 0 ? 8 : 32;
    if (on_tensor_cores && fits_unaligned(problem, arch)) {
      // Each workgroup reads all the tokens, which pays only if its class has enough rows.
      const int class_rows = problem.n / class_count(problem.n, problem.k, kWgmmaGroupK);
      limit = max(2 * class_rows, 32);
    }
    return problem.m > limit ? "the GEMM's main loops shift rows that start anywhere" : nullptr;
  }
  const int simt_limit = decodes_in_loop ? kMaxForSimt : kMaxForSimtBesidePanels;
  return problem.m > (on_tensor_cores ? kMaxForTensorCores : simt_limit)
             ? "with this many tokens arithmetic is the limit, so the GEMM's main loops take over"
             : nullptr;
}

std::optional<Gemm4Problem> small_m_problem(const MatmulProblem& gemm, const Arch& arch) {
  if (gemm.packed) return std::nullopt;
  const bool takes = gemm.op == MatmulOp::kGemm4 ? why_main_loops(gemm, arch) == nullptr
                                                 : takes_experts(gemm, arch);
  return takes ? std::optional(gemm4_problem(gemm)) : std::nullopt;
}

std::optional<Gemm4Problem> merged_problem(std::span<const MatmulProblem> gemms, bool gated,
                                           const Arch& arch) {
  Gemm4Problem merged = gemm4_problem(gemms[0]);
  // The unaligned and ragged kernels take one weight.
  if (gemms.size() == 1 || merged.m == 0 || merged.k == 0 || merged.k % 64 != 0 ||
      (why_simt(merged, arch) == nullptr && why_ragged(merged) != nullptr))
    return std::nullopt;
  merged.gated = gated;
  for (size_t i = 0; i < gemms.size(); ++i) {
    const MatmulProblem& gemm = gemms[i];
    if (gemm.m == 0 || gemm.packed || gemm.format != gemms[0].format || !gemm.aligned_weight ||
        why_main_loops(gemm, arch) != nullptr)
      return std::nullopt;
    merged.merged.at(i) = gemm.m;
    if (i > 0 && !gated) merged.n += gemm.m;
  }
  return merged.n <= kMaxGemm4Extent ? std::optional(merged) : std::nullopt;
}

Gemm4Plan search_gemm4(const Gemm4Problem& problem, const Arch& arch, Chooser& chooser) {
  return search_gemm4_tiles(problem, arch, problem.experts > 0 || why_ragged(problem) != nullptr,
                            chooser);
}

Gemm4Plan plan_gemm4(const Gemm4Problem& problem, const Arch& arch) {
  if (!arch.is_gpu() || problem.m == 0 || problem.n == 0) return {};
  if (!problem.transpose) return plan_untransposed(problem, arch);
  if (why_simt(problem, arch) != nullptr) return plan_simt(problem, arch);
  const Gemm4Plan plan =
      tuned(problem, arch, [&](Chooser& chooser) { return search_gemm4(problem, arch, chooser); });
  if (!plan.has(Role::kMain)) {
    fail(WAVEFIT_UNAVAILABLE, "no 4-bit GEMM fits in this device's ", arch.shared_bytes,
         " bytes of shared memory");
  }
  return plan;
}

Explanation explain_gemm4(const Gemm4Problem& problem, const Gemm4Plan& plan, const Arch& arch) {
  Explanation text = outline(plan, arch, "gemm4");
  if (!plan.has(Role::kMain)) return text;
  text.parameters = {
      {"tile_m", plan.tile_tokens}, {"tile_n", plan.schedule.tile_rows}, {"phases", plan.classes}};
  if (plan.method == Gemm4Method::kUntransposed) {
    text.reasons.emplace_back(
        "fp32, or few tokens and unaligned rows, leave an untransposed weight to a plain kernel");
  } else if (plan.method == Gemm4Method::kSimt) {
    text.reasons.emplace_back(why_simt(problem, arch));
    text.parameters.push_back({"extra_workgroup", plan.has_extra_workgroup ? 1 : 0});
    if (plan.has_extra_workgroup) {
      text.reasons.push_back(concat("a grid of ", plan.main().grid.x - 1,
                                    " is a multiple of 256, which resonates on AMD GPUs, so it "
                                    "gets one extra, guarded workgroup"));
    }
  } else {
    explain_tiles(text, problem, plan, arch);
  }
  if (plan.classes > 1) {
    text.reasons.push_back(
        concat("rows start at ", plan.classes,
               " different offsets from a wide load's boundary, so each workgroup takes rows "
               "that share one"));
  }
  return text;
}

TuningKey tuning_key(const Gemm4Problem& problem, const Arch& arch) {
  TuningKey key = {
      arch.name, arch.compute_units, tuning_op(problem), name_of(element_type(problem.type)), {},
      {}};
  if (problem.batch_invariant) return key;
  key.shape = {problem.m, problem.n, problem.k};
  Detail detail;
  detail.add_if(problem.experts > 0, "4bit");
  detail.add_if(problem.experts > 0, "groups=", problem.experts);
  detail.add_if(problem.experts > 0, "streamed");
  detail.add_if(problem.is_merged(), problem.gated ? "swiglu" : "merged");
  detail.add_if(problem.block_size < 64, "block=", problem.block_size);  // the rest plan alike
  detail.add_if(!problem.vector_activations && problem.k % 8 == 0, "unaligned=a");
  key.detail = detail.text();
  return key;
}

}  // namespace wavefit
