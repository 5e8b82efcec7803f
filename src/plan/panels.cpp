#include "plan/panels.h"

#include <string_view>

#include "core/refusal.h"
#include "layout/simt_tiles.h"

namespace wavefit {
namespace {

constexpr int64_t kRoomBytes = kPanelWorkspaceBytes - 4096;  // less what aligning the parts takes

// The fewest equal shares of `length` that are each at most `most`, and whole tiles if they can be.
int even_share(int length, int64_t most) {
  if (length <= most) return length;
  const int64_t granule = most >= 256 ? 256 : 8;
  const int64_t shares = ceil_div<int64_t>(length, greater(most / granule, 1) * granule);
  return static_cast<int>(lesser(round_up(ceil_div<int64_t>(length, shares), granule), length));
}

}  // namespace

bool needs_panels(const GemmProblem& problem, const Arch& arch) {
  return arch.is_gpu() && problem.four_bit && !problem.left.aligned && problem.columns > 0;
}

PanelPlan plan_panels(const GemmProblem& problem, const Arch& arch) {
  constexpr int kLineElements = 64;  // runs start on cache lines
  const bool by_lines = problem.left.contiguous == Contiguous::kLines;
  const int64_t line_bytes = 2 * round_up<int64_t>(problem.depth, kLineElements);
  PanelPlan plan;
  plan.tokens = problem.columns;
  int64_t room = kRoomBytes;
  if (!problem.right.aligned && problem.batches == 1 && !problem.is_grouped()) {
    // A copy that keeps tokens contiguous pads them too.
    plan.tokens =
        even_share(problem.columns, room / 2 / line_bytes / kLineElements * kLineElements);
    room -= lesser(copy_bytes(problem.right, plan.tokens, problem.depth), room / 2);
  }
  plan.lines = even_share(problem.rows, room / (line_bytes * problem.batches) / 8 * 8);
  plan.pitch = by_lines ? round_up(plan.lines, 8) : line_bytes / 2;
  plan.panel_bytes = 2 * plan.pitch * (by_lines ? problem.depth : plan.lines) * problem.batches;

  int64_t most_bytes = 0;
  for (const int lines : {plan.lines, problem.rows % plan.lines}) {
    for (const int tokens : {plan.tokens, problem.columns % plan.tokens}) {
      const GemmPlan piece = plan_piece(problem, plan, lines, tokens, arch).plan;
      most_bytes = greater(most_bytes, piece.workspace_bytes);
      if (plan.launch_count == 0) plan.add(piece.launches[0]);
    }
  }
  plan.reserve_workspace(plan.panel_bytes + most_bytes);
  return plan;
}

PanelPiece plan_piece(const GemmProblem& whole, const PanelPlan& panels, int lines, int tokens,
                      const Arch& arch) {
  GemmProblem problem = whole;
  problem.rows = lines;
  problem.columns = tokens;
  problem.four_bit = false;
  problem.left.aligned = true;
  if (lines == 1 || tokens == 1) problem.out_is_row_major = tokens > 1;
  const GemmPlan plan = plan_gemm(problem, arch);
  if (!plan.join || panels.panel_bytes + plan.workspace_bytes <= kRoomBytes) return {problem, plan};
  problem.wishes.batch_invariant = true;  // which leaves no partial sums
  return {problem, plan_gemm(problem, arch)};
}

Launch plan_panel_decode(int64_t vectors, int batches) {
  constexpr int64_t kMostWorkgroups = 2048;  // the kernel strides over the rest
  const int64_t across = lesser(ceil_div(vectors, 2 * kGemmHelperThreads), kMostWorkgroups);
  return {.kernel = Kernel::gemm_decode_panel,
          .grid = {static_cast<int>(across), batches},
          .threads = {kGemmHelperThreads},
          .shared_bytes = NibbleTables::kBytes};
}

Explanation explain_product(const GemmProblem& problem, const Arch& arch) {
  if (!needs_panels(problem, arch)) return explain_gemm(problem, arch);
  const PanelPlan plan = plan_panels(problem, arch);
  const GemmProblem piece = plan_piece(problem, plan, plan.lines, plan.tokens, arch).problem;
  Explanation text = explain_gemm(piece, arch);
  // In the caller's terms, tokens are the rows.
  for (wavefit_parameter& parameter : text.parameters) {
    const std::string_view name = parameter.name;
    if (name == "tile_m" || name == "tile_n")
      parameter.name = name == "tile_m" ? "tile_n" : "tile_m";
    if (name == "swapped") parameter.value ^= 1;
  }
  text.plan = plan;
  text.parameters.insert(text.parameters.end(),
                         {{"panel_m", plan.tokens}, {"panel_n", plan.lines}});
  text.reasons = {
      concat("the weight's stored rows do not all start on 16 bytes, so it is decoded into ",
             "the workspace in ", ceil_div(problem.rows, plan.lines),
             " panels, and each is multiplied as a 16-bit operand")};
  return text;
}

}  // namespace wavefit
