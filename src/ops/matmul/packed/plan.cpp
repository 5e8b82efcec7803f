#include "ops/matmul/packed/plan.h"

#include <numeric>

#include "core/error.h"
#include "ops/matmul/packed/cost.h"
#include "ops/matmul/packed/instances.h"

namespace wavefit {
namespace {

constexpr Instance<PackedVariant> kMma[] = {WF_KERNELS_packed_mma(WF_INSTANCE)};
constexpr Instance<PackedVariant> kWave[] = {WF_KERNELS_packed_wave(WF_INSTANCE)
                                                 WF_KERNELS_packed_wave_tall(WF_INSTANCE)};
constexpr Instance<FloatType> kSimt[] = {WF_PACKED_SIMT(WF_INSTANCE)};
constexpr int kMaxTokens = 32;

PackedVariant variant_of(const PackedProblem& problem, int tokens, int pairs = 1) {
  return {problem.type, problem.format.code, tokens, problem.has_codebook, pairs};
}

PackedMethod method_of(const PackedProblem& problem, const Arch& arch) {
  if (problem.type == FloatType::kFp32) return PackedMethod::kSimt;
  if (arch.target.has_mma()) return PackedMethod::kMma;
  return WaveTile::is_built(arch.target, variant_of(problem, 16)) ? PackedMethod::kWave
                                                                  : PackedMethod::kSimt;
}

// An expert may well have twice the mean.
int tile_tokens(const PackedProblem& problem, const Arch& arch) {
  const PackedMethod method = method_of(problem, arch);
  if (method == PackedMethod::kSimt) return StripTile::kSimtTokens;
  const int tokens =
      problem.ragged ? min(ceil_div(2 * problem.m, problem.batches), problem.m) : problem.m;
  if (method == PackedMethod::kMma) return tokens <= 8 ? 8 : tokens <= 16 ? 16 : kMaxTokens;
  return tokens > 16 && WaveTile::is_built(arch.target, variant_of(problem, kMaxTokens))
             ? kMaxTokens
             : 16;
}

// Only AMD's matrix units take NF4 and FP4 here. One token on RDNA stays with dot2, which is as
// quick, and so does a caller who sets that kernel's extra workgroup.
bool takes_codebook(const MatmulProblem& gemm, const Arch& arch) {
  constexpr int kRun = 64;
  if (!gemm.format || gemm.format->group_size < kRun || gemm.k % kRun != 0 || !gemm.mma_a.aligned ||
      !has_whole_octets(gemm) || method_of(packed_problem(gemm), arch) != PackedMethod::kWave)
    return false;
  const bool for_dot2 = gemm.op == MatmulOp::kGemm4 && gemm.n == 1 && arch.target.has_dot2;
  return !for_dot2 && gemm.extra_workgroup == 0;
}

// Of a warp or, where the waves share tables, of a wave.
int lanes_of(PackedMethod method, const Arch& arch) {
  return method == PackedMethod::kWave ? arch.target.wave_size : 32;
}

// An upper bound for any offsets. It includes the tiles past the last offset.
int64_t token_tiles(const PackedProblem& problem, int tokens) {
  const int64_t tiles = ceil_div(problem.m, tokens);
  return problem.ragged ? min(tiles + problem.batches, problem.m) : tiles * problem.batches;
}

PackedPlan plan_with(const PackedProblem& problem, const PackedVariant& variant, int row_warps,
                     int slices, const Arch& arch) {
  const int tokens = variant.tokens;
  PackedPlan plan;
  plan.slices = slices;
  plan.pairs = variant.pairs;
  plan.gated = problem.gated;
  plan.method = method_of(problem, arch);
  const bool is_mma = plan.method == PackedMethod::kMma;
  const bool is_wave = plan.method == PackedMethod::kWave;
  plan.stage = PackedStageMap::of(problem.format, min(problem.m, tokens));
  plan.warp_bytes =
      max(is_mma ? StripTile::kStages * plan.stage.bytes : 0,
          variant.pairs * tokens * (is_wave ? WaveTile::kTokenBytes : StripTile::kTokenBytes));
  const bool has_tables = is_wave && WaveTile::has_tables(variant);
  GemmSchedule& schedule = plan.schedule;
  schedule.tile_m =
      row_warps * variant.pairs * (problem.gated ? packed::kStripRows : StripTile::kRows);
  schedule.tile_n = schedule.granule = tokens;
  for (const int rows : problem.n) schedule.tiles_m += ceil_div(rows, schedule.tile_m);
  schedule.tiles_n = ceil_div(problem.m, tokens);
  plan.add(Role::kMain, {.kernel = is_mma    ? kernel_for(kMma, variant)
                                   : is_wave ? kernel_for(kWave, variant)
                                             : kernel_for(kSimt, problem.type),
                         .grid = {schedule.tiles_m, static_cast<int>(token_tiles(problem, tokens))},
                         .threads = {lanes_of(plan.method, arch), slices, row_warps},
                         .shared_bytes = max(row_warps * slices * plan.warp_bytes,
                                             has_tables ? WaveTile::table_bytes(arch.target) : 0)});
  return plan;
}

void search_variant(PackedPlan& best, const PackedProblem& problem, const PackedVariant& variant,
                    const Arch& arch, Chooser& chooser) {
  const PackedMethod method = method_of(problem, arch);
  const int lanes = lanes_of(method, arch);
  const int max_warps = method == PackedMethod::kWave
                            ? WaveTile::max_threads(arch.target, variant) / lanes
                            : StripTile::max_warps(variant.tokens);
  for (int row_warps = 1; row_warps <= max_warps; ++row_warps) {
    for (int slices = 1; slices * row_warps <= max_warps; ++slices) {
      // A wave of 64 is two warps.
      if (slices * row_warps * lanes % arch.target.wave_size != 0) continue;
      const PackedPlan plan = plan_with(problem, variant, row_warps, slices, arch);
      if (plan.main().shared_bytes > arch.shared_bytes) break;
      if (chooser.prefers(plan.main().kernel, {{"row_warps", row_warps}, {"slices", slices}},
                          [=] { return packed_microseconds(problem, plan, arch); }))
        best = plan;
    }
  }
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
          .gated = false,
          .has_codebook = !gemm.packed};
}

bool has_small_m(const MatmulProblem& gemm, const Arch& arch) {
  if (!gemm.transpose || !arch.is_gpu() || gemm.n == 0) return false;
  if (!gemm.packed && !takes_codebook(gemm, arch)) return false;
  const PackedProblem problem = packed_problem(gemm);
  const bool has_loop = arch.has_wgmma && gemm.type != FloatType::kFp32;
  // It keeps one order of accumulation only by keeping every M on one kernel.
  if (gemm.options.batch_invariant || gemm.options.always_check) return false;
  // Up to these counts of tokens, it is quicker to read the weight again for every few of them.
  const int simt_limit = gemm.type == FloatType::kFp32 ? StripTile::kSimtTokens : 16;
  const int tokens = tile_tokens(problem, arch);
  // The portable main loop reads NF4 and FP4, where a packed weight would need panels.
  const int tile_limit = problem.has_codebook ? kMaxTokens : 4 * kMaxTokens;
  // Experts' tiles hold twice the mean, and Hopper's loop is quicker than all but tiles of 8.
  const int limit = has_loop                                          ? (problem.ragged ? 4 : 16)
                    : method_of(problem, arch) == PackedMethod::kSimt ? simt_limit
                                                                      : tile_limit;
  const int64_t tiles = token_tiles(problem, tokens);
  return gemm.n <= int64_t{limit} * (problem.ragged ? gemm.batches : 1) && tiles <= kMaxGridY &&
         tiles * ceil_div(gemm.m, packed::kStripRows) <= arch.max_workgroups(1024);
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
    if (gemms[i].packed != gemms[0].packed || gemms[i].format != gemms[0].format ||
        !has_small_m(gemms[i], arch))
      return std::nullopt;
    if (!gated) merged.n.at(i) = gemms[i].m;
  }
  return merged;
}

PackedPlan search_packed(const PackedProblem& problem, const Arch& arch, Chooser& chooser) {
  const int tokens = tile_tokens(problem, arch);
  PackedPlan best;
  search_variant(best, problem, variant_of(problem, tokens), arch, chooser);
  if (const PackedVariant tall = variant_of(problem, tokens, 2);
      WaveTile::is_built(arch.target, tall))
    search_variant(best, problem, tall, arch, chooser);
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
  constexpr const char* kMethods[] = {
      "plain multiply-adds take it, in fp32",
      "masks and shifts decode it for mma.sync, with no table",
      "it is decoded straight into the matrix units' registers, and its scales multiply the sums"};
  text.reasons.emplace_back(kMethods[static_cast<int>(plan.method)]);
  return text;
}

TuningKey tuning_key(const PackedProblem& problem, const Arch& arch) {
  const bool grouped = problem.ragged || problem.batches > 1;
  Detail detail;
  detail.add_if(!problem.has_codebook, name_of(problem.format.code));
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
