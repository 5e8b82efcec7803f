#include "plan/gemm.h"

#include "core/refusal.h"
#include "plan/gemm_hopper.h"
#include "plan/gemm_portable.h"
#include "plan/gemm_scaled.h"
#include "plan/tuning.h"

namespace wavefit {
namespace {

// Longer runs start on sectors or cache lines, which are quicker to read and cost little room.
int64_t padded_length(int length, ElementType type) {
  const int64_t bytes = int64_t{length} * size_of(type);
  return round_up(bytes, bytes < 256 ? 16 : bytes < 2048 ? 32 : 128) / size_of(type);
}

Repack plan_copy(const OperandForm& form, int lines, int depth, int64_t& offset) {
  const int64_t bytes = copy_bytes(form, lines, depth);
  const Repack copy = {striding_launch(Kernel::gemm_repack, bytes / 16), form, offset,
                       padded_length(form.by_lines() ? lines : depth, form.type)};
  offset += bytes;
  return copy;
}

void require_own_fp8(const GemmProblem& problem, const Arch& arch) {
  const ElementType type = problem.left.type;
  if (arch.has_fnuz() ? !is_ocp_fp8(type) : !is_fnuz(type)) return;
  fail(WAVEFIT_INVALID_TYPE, "a is ", name_of(type), ", but the FP8 types of ", arch.name, " are ",
       arch.has_fnuz() ? "e4m3fnuz and e5m2fnuz; to_fnuz converts e4m3fn exactly"
                       : "e4m3fn and e5m2");
}

}  // namespace

CallerTile caller_tile(const GemmProblem& problem, bool swapped, int tile_rows, int tile_columns) {
  // A 4-bit weight is the caller's right operand, though it comes as the left.
  if (swapped != problem.four_bit) return {tile_columns, tile_rows, 1};
  return {tile_rows, tile_columns, 0};
}

GemmSchedule whole_tiles(const GemmProblem& problem, int tile_rows, int tile_columns) {
  const int down = ceil_div(problem.rows, tile_rows);
  const int across = ceil_div(problem.columns, tile_columns);
  const int64_t tiles = int64_t{down} * across * problem.batches;
  return {.tile_rows = tile_rows,
          .tile_columns = tile_columns,
          .down = down,
          .across = across,
          .band = across,
          .chiplets = 1,
          .whole_tiles = problem.ragged == Ragged::kNone ? static_cast<int>(tiles) : 0,
          .split_tiles = 0,
          .splits = 1,
          .split_depth = problem.depth,
          .granule = problem.ragged == Ragged::kRows ? tile_rows : tile_columns};
}

void split_last_tiles(GemmSchedule& schedule, int tiles, int splits, int depth, int step_depth) {
  if (splits == 1 || depth <= step_depth) return;
  schedule.split_depth = ceil_div(ceil_div(depth, step_depth), splits) * step_depth;
  schedule.splits = (depth - 1) / schedule.split_depth + 1;
  schedule.split_tiles = tiles;
  schedule.whole_tiles -= tiles;
}

Launch striding_launch(Kernel kernel, int64_t items) {
  constexpr int64_t kMostWorkgroups = 1 << 20;
  const int64_t workgroups = clamped(ceil_div(items, kGemmHelperThreads), 1, kMostWorkgroups);
  return {kernel, {static_cast<int>(workgroups)}, {kGemmHelperThreads}};
}

int64_t copy_bytes(const OperandForm& form, int lines, int depth) {
  const bool by_lines = form.by_lines();
  return size_of(form.type) * padded_length(by_lines ? lines : depth, form.type) *
         (by_lines ? depth : lines) * form.batches;
}

void add_helpers(GemmPlan& plan, const GemmProblem& problem, bool copies_left, bool copies_right) {
  const GemmSchedule& schedule = plan.schedule;
  int64_t bytes = int64_t{4} * schedule.tile_elements() * schedule.split_tiles * schedule.splits;
  if (plan.hopper.joins) bytes = 0;
  if (bytes > 0) {
    const int across = ceil_div(schedule.tile_elements(), kRunLength * kGemmHelperThreads);
    plan.join = {Kernel::gemm_join, {across, schedule.split_tiles}, {kGemmHelperThreads}};
  }
  if (copies_left && problem.depth > 0)
    plan.left_copy = plan_copy(problem.left, problem.rows, problem.depth, bytes);
  if (copies_right && problem.depth > 0)
    plan.right_copy = plan_copy(problem.right, problem.columns, problem.depth, bytes);
  if (bytes > 0) plan.reserve_workspace(bytes);
}

GemmPlan plan_gemm(const GemmProblem& problem, const Arch& arch) {
  if (!arch.is_gpu() || problem.rows == 0 || problem.columns == 0 || problem.batches == 0 ||
      problem.type == FloatType::kFp32)
    return {};
  require_own_fp8(problem, arch);
  if (const std::optional<GemmPlan> plan = plan_hopper_gemm(problem, arch)) return *plan;
  const auto search = portable_loop_takes(problem) ? plan_portable_gemm : plan_scaled_gemm;
  return tuned(problem, arch, [&](Chooser& chooser) { return search(problem, arch, chooser); });
}

Explanation explain_gemm(const GemmProblem& problem, const Arch& arch) {
  const GemmPlan plan = plan_gemm(problem, arch);
  Explanation text = outline(plan, arch, "gemm");
  if (plan.launch_count == 0) return text;
  const GemmSchedule& schedule = plan.schedule;
  const CallerTile tile =
      caller_tile(problem, plan.swapped, schedule.tile_rows, schedule.tile_columns);
  const bool swapped = tile.swapped != 0;
  text.parameters = {{"tile_m", tile.m},
                     {"tile_n", tile.n},
                     {"swapped", tile.swapped},
                     {"splits", schedule.splits},
                     {"split_tiles", schedule.split_tiles}};
  const GemmProblem seen = plan.swapped ? problem.transposed() : problem;
  if (plan.loop == MainLoop::kHopper) {
    explain_hopper_gemm(text, seen, plan, arch);
  } else if (plan.loop == MainLoop::kScaled) {
    explain_scaled_gemm(text, seen, plan, arch);
  } else {
    explain_portable_gemm(text, seen, plan, arch);
  }
  if (schedule.splits > 1) {
    text.reasons.push_back(concat(
        schedule.whole_tiles > 0 ? "the last wave's " : "the ", schedule.split_tiles,
        " tiles would leave much of the card idle, so their K is split ", schedule.splits,
        " ways and ", plan.join ? "a second kernel" : "a cluster", " adds the parts in order"));
  }
  for (const bool left : {true, false}) {
    if (!(left ? plan.left_copy : plan.right_copy)) continue;
    text.reasons.push_back(
        concat(left != swapped ? "a" : "b",
               " is strided or not aligned to 16 bytes, so it is copied into the workspace"));
  }
  if (problem.wishes.batch_invariant)
    text.reasons.emplace_back(
        "batch_invariant keeps K in one piece, so that M cannot change a sum's order");
  return text;
}

}  // namespace wavefit
