#include "ops/matmul/hopper/small/chained.h"

#include "core/error.h"
#include "ops/matmul/hopper/plan.h"
#include "ops/matmul/hopper/small/instances.h"
#include "ops/matmul/hopper/small/layout.h"

namespace wavefit {
namespace {

constexpr Instance<ChainedVariant> kInstances[] = {WF_KERNELS_hopper_chained(WF_INSTANCE)};

// Microseconds on an H100, from scripts/fit-costs.
struct Constants {
  double start = 2.74;
  double table = 0.153;
  double per_wave = 3.24;
  double first_stage_per_kb = 0.0266;

  // For one stage of one strip.
  double decode[3] = {0.745, 0.335, 0.289};  // in the order of decoder_kind
  double multiply = 0.143;
  double multiply_per_token = 0.00521;
  double hand_over = 0.0277;
  double busy[3] = {0.0945, 0.036, 0.0559};  // the unit, of which each warp has its share
  double busy_per_token = 0.00322;
  double latency = 0.604;  // of a stage's copies
  double min_stage = 0.308;

  double memory = 1.17;
} costs;

double chained_microseconds(const GemmProblem& problem, const SmallPlan& plan, const Arch& arch) {
  const SmallShape& shape = plan.shape;
  const CodeStages& codes = shape.codes;
  const int kind = decoder_kind(problem);
  const int tokens = plan.schedule.tile_n;
  const double chain = costs.multiply + costs.multiply_per_token * tokens +
                       (codes.teams > 1 ? costs.hand_over : 0.0);
  const double turn = max(chain, (chain + costs.decode[kind]) / codes.teams);
  const double busy = (costs.busy[kind] + costs.busy_per_token * tokens) * codes.team_warps;
  const double refill =
      shape.stages < shape.tile_stages ? costs.latency / max(shape.stages - codes.teams, 1) : 0.0;
  const int waves = ceil_div(plan.schedule.tiles_m, arch.compute_units);
  const double loop =
      waves * shape.tile_stages * overlapped(overlapped(turn, busy), max(refill, costs.min_stage));
  const double bytes = 1.0 * codes.bytes / shape.mma_a.tile_rows * problem.m * shape.tile_stages;
  return costs.start + (problem.packed ? 0.0 : costs.table) +
         costs.first_stage_per_kb * shape.stage_bytes / 1024 +
         overlapped(loop + costs.per_wave * (waves - 1), costs.memory * bytes / arch.bytes_per_us);
}

// A warp always takes the same stages, so it cannot mistake one phase of their barriers for
// another. Gives the bytes of shared memory, or 0 if too few stages fit.
int place_chain(SmallShape& shape, const GemmProblem& problem, const Arch& arch) {
  CodeStages& codes = shape.codes;
  const int tables = problem.packed ? 0 : PairTables::kBytes;
  // The last box of tokens may be shorter than what ldmatrix reads.
  const int rest = max(tables + codes.team_warps * ChainedTile::kScratchBytes, 4 * kBoxAlignment);
  codes.offset = kBoxAlignment;
  shape.mma_b.offset = codes.offset + codes.stage_bytes;
  shape.stage_bytes = codes.stage_bytes + shape.mma_b.room();
  const int wanted = max(ceil_div(64 << 10, codes.bytes), 2 * codes.teams + 1);
  const int room =
      min((arch.shared_bytes - codes.offset - rest) / shape.stage_bytes, SmallTile::kMaxStages);
  shape.stages = min(room / codes.teams, ceil_div(wanted, codes.teams)) * codes.teams;
  if (room >= shape.tile_stages && shape.tile_stages < 2 * shape.stages)
    shape.stages = shape.tile_stages;
  if (shape.stages < min(shape.tile_stages, codes.teams + 1)) return 0;
  codes.prefetched = min(ceil_div(8 << 10, codes.bytes), shape.stages);
  codes.tables = codes.offset + shape.stages * shape.stage_bytes;
  shape.staging = codes.tables + tables;
  return alone_on_unit(codes.tables + rest, arch);
}

}  // namespace

SmallPlan search_hopper_chained(const GemmProblem& problem, const Arch& arch, Chooser& chooser) {
  const int tokens = problem.n <= 8 ? 8 : round_up(problem.n, 16);
  const char* kernel = kernel_for(kInstances, {problem.type, tokens});
  if (kernel == nullptr || !problem.is_4_bit() || problem.is_grouped() || problem.batches > 1 ||
      !problem.mma_a.aligned || !problem.mma_b.aligned || problem.mma_a.mn_major() ||
      problem.mma_b.mn_major())
    return {};
  SmallPlan best;
  for (int strips = 1; strips <= min(ChainedTile::kMaxWarps, ceil_div(problem.m, 16)); ++strips) {
    const auto shape = small_shape(problem, 16 * strips, tokens, ChainedTile::kKBlocks);
    for (int turns = 1;
         shape && turns <= min(ChainedTile::kMaxWarps / strips, min(shape->tile_stages, 4));
         ++turns) {
      SmallPlan plan;
      plan.shape = *shape;
      plan.shape.is_chained = plan.shape.mma_a.read_once = true;
      plan.shape.codes.team_warps = strips;
      plan.shape.codes.teams = turns;
      plan.schedule = whole_tiles(problem, 16 * strips, tokens);
      const int shared_bytes = place_chain(plan.shape, problem, arch);
      if (shared_bytes == 0) continue;
      plan.add(Role::kMain,
               {kernel, {plan.schedule.tiles_m}, {32 * (strips * turns + 1)}, shared_bytes});
      if (chooser.prefers(kernel, {{"row_warps", strips}, {"slices", turns}},
                          [=] { return chained_microseconds(problem, plan, arch); }))
        best = plan;
    }
  }
  return best;
}

void explain_hopper_chained(Explanation& text, const SmallShape& shape) {
  text.parameters.insert(text.parameters.end(), {{"row_warps", shape.codes.team_warps},
                                                 {"slices", shape.codes.teams},
                                                 {"stages", shape.stages}});
  text.reasons.emplace_back(
      "with so few tokens, warps decode the weight into registers and take turns to add along K in "
      "the main loops' order");
}

CostModel chained_cost_model() { return CostModel::of(__FILE__, costs); }

}  // namespace wavefit
