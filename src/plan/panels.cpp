#include "plan/panels.h"

#include <string_view>

#include "core/refusal.h"
#include "layout/simt_tiles.h"
#include "plan/gemm_hopper.h"

namespace wavefit {
namespace {

constexpr int64_t kRoomBytes = kPanelWorkspaceBytes - 4096;  // less what aligning the parts takes
constexpr int kLineElements = 64;                            // runs start on cache lines

// The fewest equal shares of `length` that are each at most `most`, and whole tiles if they can be.
int even_share(int length, int64_t most) {
  if (length <= most) return length;
  const int64_t granule = most >= 256 ? 256 : 8;
  const auto shares = ceil_div<int64_t>(length, greater(most / granule, 1) * granule);
  return static_cast<int>(lesser(round_up(ceil_div<int64_t>(length, shares), granule), length));
}

int64_t line_bytes(const GemmProblem& problem) {
  return 2 * round_up<int64_t>(problem.depth, kLineElements);
}

bool loop_decodes(const GemmProblem& problem, const Arch& arch) {
  return problem.left.aligned || shifts_weight(problem, arch);
}

bool is_one_product(const GemmProblem& problem) {
  return problem.batches == 1 && !problem.is_grouped();
}

// Their copy leaves half the room to a panel, if there is one, whichever axis it pads.
int tokens_at_a_time(const GemmProblem& problem, bool has_panel) {
  if (problem.right.aligned || !is_one_product(problem)) return problem.columns;
  const int64_t most = kRoomBytes / (has_panel ? 2 : 1) / line_bytes(problem);
  return even_share(problem.columns,
                    problem.right.by_lines() ? most / kLineElements * kLineElements : most);
}

}  // namespace

bool needs_panels(const GemmProblem& problem, const Arch& arch) {
  return arch.is_gpu() && problem.four_bit && problem.columns > 0 &&
         problem.type != FloatType::kFp32 &&
         (!loop_decodes(problem, arch) || (!problem.right.aligned && is_one_product(problem)));
}

PanelPlan plan_panels(const GemmProblem& problem, const Arch& arch) {
  PanelPlan plan;
  plan.lines = problem.rows;
  plan.tokens = tokens_at_a_time(problem, !loop_decodes(problem, arch));
  if (!loop_decodes(problem, arch)) {
    const int64_t copy =
        problem.right.aligned ? 0 : copy_bytes(problem.right, plan.tokens, problem.depth);
    const int64_t room = kRoomBytes - lesser(copy, kRoomBytes / 2);
    const bool by_lines = problem.left.by_lines();
    plan.lines = even_share(problem.rows, room / (line_bytes(problem) * problem.batches) / 8 * 8);
    plan.pitch = by_lines ? round_up(plan.lines, 8) : line_bytes(problem) / 2;
    plan.panel_bytes = 2 * plan.pitch * (by_lines ? problem.depth : plan.lines) * problem.batches;
  }

  int64_t most_bytes = 0;
  for (const int lines : {plan.lines, problem.rows % plan.lines}) {
    for (const int tokens : {plan.tokens, problem.columns % plan.tokens}) {
      const GemmPlan piece = plan_piece(problem, plan, lines, tokens, arch).plan;
      most_bytes = greater(most_bytes, piece.workspace_bytes);
      if (plan.launch_count == 0) plan.add(piece.launches[0]);
    }
  }
  if (plan.panel_bytes + most_bytes > 0) plan.reserve_workspace(plan.panel_bytes + most_bytes);
  return plan;
}

PanelPiece plan_piece(const GemmProblem& whole, const PanelPlan& panels, int lines, int tokens,
                      const Arch& arch) {
  GemmProblem problem = whole;
  problem.rows = lines;
  problem.columns = tokens;
  problem.four_bit = panels.panel_bytes == 0;
  problem.left.aligned |= !problem.four_bit;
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

namespace {

Explanation explain_main_loop(const GemmProblem& problem, const Arch& arch) {
  if (!needs_panels(problem, arch)) return explain_gemm(problem, arch);
  const PanelPlan plan = plan_panels(problem, arch);
  const GemmProblem piece = plan_piece(problem, plan, plan.lines, plan.tokens, arch).problem;
  Explanation text = explain_gemm(piece, arch);
  text.plan = plan;
  text.parameters.push_back({"panel_m", plan.tokens});
  if (!piece.four_bit) {
    // The piece knows nothing of the weight, and took its lines for the caller's M.
    for (wavefit_parameter& parameter : text.parameters) {
      const std::string_view name = parameter.name;
      if (name == "tile_m") parameter.name = "tile_n";
      if (name == "tile_n") parameter.name = "tile_m";
      if (name == "swapped") parameter.value ^= 1;
    }
    text.parameters.push_back({"panel_n", plan.lines});
    text.reasons = {concat(
        "the weight's stored rows do not all start on 16 bytes, so it is decoded into ",
        "the workspace ", plan.lines, " of N at a time, and multiplied as a 16-bit operand")};
  }
  if (plan.tokens < problem.columns) {
    text.reasons.push_back(concat("a is not aligned to 16 bytes, so it goes ", plan.tokens,
                                  " rows at a time, which leaves room for a copy"));
  }
  return text;
}

}  // namespace

Explanation explain_product(const GemmProblem& problem, const Arch& arch,
                            const Fp32Details& details) {
  Explanation text = explain_main_loop(problem, arch);
  const std::optional<Fp32Plan> fp32 = plan_fp32_gemm(problem, details, arch);
  if (!fp32) return text;
  fp32->reserve_in(text.plan);
  if (problem.type == FloatType::kFp32) {
    text.kernel = name_of(fp32->multiply.kernel);
    text.reasons = {"the matrix units would round fp32 inputs, so plain multiply-adds take them"};
  } else {
    text.reasons.emplace_back(
        "a last kernel repeats the product in fp32 if the weight's values do not fit fp16");
  }
  return text;
}

}  // namespace wavefit
