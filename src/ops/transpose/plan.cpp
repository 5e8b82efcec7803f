#include "ops/transpose/plan.h"

#include <utility>

#include <numeric>
#include "core/error.h"
#include "ops/transpose/cost.h"
#include "ops/transpose/instances.h"
#include "tuning/tuning.h"

namespace wavefit {
namespace {

constexpr Instance<PackedTile> kPacked[] = {WF_PACKED(WF_INSTANCE)};
constexpr Instance<int> kGather[] = {WF_GATHER(WF_INSTANCE)};
constexpr Instance<CastVariant> kCast[] = {WF_CAST(WF_INSTANCE)};

const char* why_gather(const Permutation& p) {
  const int column_axis = p.axis_with_in_stride(1);
  if (column_axis < 0) return "no axis of the input is contiguous";
  if (column_axis == 0) return "the innermost axis stays in place";
  return packed_choices(p).empty()
             ? "an innermost axis is short, so square tiles would be under half full"
             : "gathering has the least estimate";
}

void add_launch(TransposePlan& plan, const char* kernel, int threads, int shared_bytes,
                const Arch& arch) {
  plan.tiles = 1;
  for (int i = 0; i < plan.walk.rank; ++i) plan.tiles *= plan.walk.axes[i].tiles.value;
  checked_tiles(plan.tiles);
  plan.add(Role::kMain, {.kernel = kernel,
                         .grid = {static_cast<int>(min(plan.tiles, arch.max_workgroups(threads)))},
                         .threads = {threads},
                         .shared_bytes = shared_bytes});
}

TransposePlan gather_plan(const Permutation& p, const GatherChoice& choice, const Arch& arch) {
  TransposePlan plan;
  plan.choice = choice;
  plan_gather(p, choice, plan);
  add_launch(plan, kernel_for(kGather, p.bits), GatherTile::kThreads,
             plan.gather.shared_bytes(p.bits), arch);
  return plan;
}

TransposePlan search(const Permutation& p, const Arch& arch, Chooser& chooser) {
  TransposePlan best;
  const auto prefers = [&](const TransposePlan& plan,
                           std::initializer_list<wavefit_parameter> settings) {
    return chooser.prefers(plan.main().kernel, settings,
                           [=] { return transpose_microseconds(p, plan, arch); });
  };
  for (const PackedChoice& choice : packed_choices(p)) {
    for (const bool columns_first : {false, true}) {
      TransposePlan plan;
      plan_packed(p, choice, columns_first, plan);
      const PackedTile tile = plan.packed.value_or(PackedTile());
      add_launch(plan, kernel_for(kPacked, tile), tile.threads, tile.shared_bytes(), arch);
      if (prefers(plan, {{"columns_first", columns_first ? 1 : 0},
                         {"row_axes", choice.row_rank},
                         {"column_axes", choice.column_rank}}))
        best = plan;
    }
  }
  std::optional<GatherChoice> gathered;
  for (const int staged_kb : {20, 40}) {
    for (const int in_bytes : {64, 128, 256, 512}) {
      for (const bool inputs_first : {true, false}) {
        const GatherChoice choice = {in_bytes, 1024 * staged_kb, inputs_first, false};
        if (prefers(gather_plan(p, choice, arch), {{"in_bytes", in_bytes},
                                                   {"staged_kb", staged_kb},
                                                   {"inputs_first", inputs_first ? 1 : 0}}))
          gathered = {in_bytes, choice.staged_bytes, inputs_first, true};
      }
    }
  }
  return gathered ? gather_plan(p, *gathered, arch) : best;
}

void explain_packed(Explanation& text, const TransposePlan& plan, const PackedTile& tile) {
  text.parameters.insert(text.parameters.end(),
                         {{"tile_rows", tile.rows()},
                          {"tile_columns", tile.columns()},
                          {"word_elements", tile.word_elements()},
                          {"groups", tile.groups},
                          {"columns_first", plan.walk.edge_axes[1] == 0 ? 1 : 0},
                          {"row_axes", plan.matrix.row_axes.rank},
                          {"column_axes", plan.matrix.column_axes.rank}});
  text.reasons.push_back(concat(tile.threads, " threads make ", tile.groups,
                                " shared-memory groups of 32, whatever the wave size"));
  if (tile.spans)
    text.reasons.emplace_back("rows and columns run through several axes, which makes them longer");
  if (tile.ragged)
    text.reasons.emplace_back("rows are not aligned, so aligned vectors are shifted in registers");
  if (plan.matrix.halo_bytes > 0) {
    text.reasons.emplace_back(
        "the output's rows are not aligned, so tiles overlap and store whole sectors");
  }
}

// The batched transpose of the cast's bytes. Its axes are not merged, so that they keep their
// roles.
Permutation permutation_of(const CastTransposeProblem& problem) {
  const int64_t matrix = problem.rows * problem.columns;
  return {.bits = 8,
          .rank = 3,
          .axes = {{{problem.rows, problem.columns, 1},
                    {problem.columns, 1, problem.rows},
                    {problem.matrices, matrix, matrix}}},
          .alignment = problem.plain_alignment,
          .out_alignment = problem.transposed_alignment};
}

}  // namespace

uint32_t checked_tiles(int64_t tiles) {
  if (!std::in_range<uint32_t>(tiles))
    refuse("x makes ", tiles, " tiles, at least one for each matrix, but the limit is 2^32 - 1");
  return static_cast<uint32_t>(tiles);
}

TransposePlan plan_transpose(const Permutation& permutation, const Arch& arch) {
  if (!arch.is_gpu() || permutation.count() == 0) return {};
  return tuned(permutation, arch,
               [&](Chooser& chooser) { return search(permutation, arch, chooser); });
}

Explanation explain_transpose(const Permutation& permutation, const Arch& arch) {
  const TransposePlan plan = plan_transpose(permutation, arch);
  Explanation text = outline(plan, arch, "transpose");
  if (!plan.has(Role::kMain)) return text;
  text.parameters = {
      {"axes", permutation.rank}, {"element_bits", permutation.bits}, {"tiles", plan.tiles}};
  if (plan.packed) {
    explain_packed(text, plan, *plan.packed);
  } else {
    text.parameters.insert(text.parameters.end(),
                           {{"in_bytes", plan.choice.in_bytes},
                            {"staged_kb", plan.choice.staged_bytes / 1024},
                            {"inputs_first", plan.choice.inputs_first ? 1 : 0},
                            {"in_runs", plan.gather.in.run_count},
                            {"out_runs", plan.gather.out.run_count}});
    text.reasons.push_back(
        concat(why_gather(permutation), "; a tile spans enough axes to make long runs"));
  }
  return text;
}

CastTransposePlan plan_cast_transpose(const CastTransposeProblem& problem, const Arch& arch) {
  CastTransposePlan plan;
  plan.add(Role::kPrepareOut,
           {"cast_transpose_clear", {}, {kGroupThreads}});  // even with nothing to cast
  const Permutation permutation = permutation_of(problem);
  const int64_t elements = permutation.count();
  if (!arch.is_gpu() || elements == 0) return plan;
  // Three quarters of the bytes move along rows.
  plan_packed(permutation, {1, 1, {1}}, true, plan);
  const PackedTile tile = plan.packed.value_or(PackedTile());
  add_launch(plan, kernel_for(kCast, {problem.type, tile.ragged}), tile.threads,
             tile.shared_bytes() + 4 * tile.groups, arch);
  plan.share = round_up(ceil_div(elements + problem.plain_lead, plan.tiles), kHaloBytes);
  return plan;
}

Explanation explain_cast_transpose(const CastTransposeProblem& problem, const Arch& arch) {
  CastTransposePlan plan = plan_cast_transpose(problem, arch);
  if (arch.is_gpu() && !plan.has(Role::kMain))
    plan.add(Role::kMain, plan.step(Role::kPrepareOut).launch);
  Explanation text = outline(plan, arch, "cast_transpose");
  if (plan.packed) explain_packed(text, plan, *plan.packed);
  if (arch.is_gpu())
    text.reasons.emplace_back("a one-word kernel first clears the largest magnitude");
  return text;
}

// The shape is the input's, once its axes are merged and folded.
TuningKey tuning_key(const Permutation& problem, const Arch& arch) {
  TuningKey key = {
      arch.name, arch.compute_units, tuning_op(problem), concat("bits", problem.bits), {}, {}};
  std::vector<int> order(problem.rank);  // of the input's axes, innermost first
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int axis) { return problem.axes[axis].in_stride; });
  bool contiguous = true;
  int64_t elements = 1;
  for (const int axis : order) {
    contiguous &= problem.axes[axis].in_stride == elements;
    elements *= problem.axes[axis].size;
    key.shape.insert(key.shape.begin(), problem.axes[axis].size);
  }
  std::string perm;
  for (int axis = problem.rank - 1; axis >= 0; --axis)
    perm += concat(perm.empty() ? "" : ".", order.end() - std::ranges::find(order, axis) - 1);
  Detail detail;
  detail.add_if(true, "perm=", perm);
  detail.add_if(!contiguous, "strided");
  detail.add_if(problem.alignment < 16 || problem.out_alignment < 16, "unaligned=start");
  key.detail = detail.text();
  return key;
}

}  // namespace wavefit
