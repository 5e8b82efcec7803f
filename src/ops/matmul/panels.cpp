#include "ops/matmul/panels.h"

#include <string_view>

#include "core/error.h"
#include "ops/common/tiles.h"
#include "ops/matmul/hopper/plan.h"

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

// Some of a panel's lines times some tokens.
struct PanelPiece {
  GemmProblem problem;
  LoopPlan plan;
};

PanelPiece plan_piece(const GemmProblem& whole, const PanelPlan& panels, int lines, int tokens,
                      const Arch& arch) {
  GemmProblem problem = whole;
  problem.rows = lines;
  problem.columns = tokens;
  if (panels.panel_bytes > 0) problem.format.reset();
  problem.left.aligned |= !problem.is_4_bit();
  if (lines == 1 || tokens == 1) problem.out_is_row_major = tokens > 1;
  const LoopPlan plan = plan_main_loop(problem, arch);
  if (!plan.has(Role::kFinish) || panels.panel_bytes + plan.workspace_bytes() <= kRoomBytes)
    return {problem, plan};
  problem.wishes.batch_invariant = true;  // which leaves no partial sums
  return {problem, plan_main_loop(problem, arch)};
}

Launch plan_panel_decode(int64_t vectors, int batches) {
  constexpr int64_t kMostWorkgroups = 2048;  // the kernel strides over the rest
  const int64_t across = lesser(ceil_div(vectors, 2 * kStridingThreads), kMostWorkgroups);
  return {.kernel = "gemm_decode_panel",
          .grid = {static_cast<int>(across), batches},
          .threads = {kStridingThreads},
          .shared_bytes = NibbleTables::kBytes};
}

// Gives the panel, as an operand.
MatrixStack decode_panel(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                         const MatrixStack& stored, const Weight4bit& weight, int64_t first_line,
                         int lines, void* workspace, const Submission& submission) {
  const bool by_lines = problem.left.by_lines();
  const DecodePanelParams params = {
      .weight = weight,
      .codebook = codebook(weight.code),
      .first = stored.index(0, first_line, 0),
      .from = by_lines ? stored.transposed() : stored,
      .to = {workspace, plan.panel_bytes / 2 / problem.batches, plan.pitch, 1},
      .runs = by_lines ? problem.depth : lines,
      .length = by_lines ? lines : problem.depth,
      .type = problem.type};
  const int64_t vectors = int64_t{params.runs} * ceil_div(params.length, 8);
  gpu.launch(plan_panel_decode(vectors, problem.batches), params, submission);
  return by_lines ? params.to.transposed() : params.to;
}

}  // namespace

bool needs_panels(const GemmProblem& problem, const Arch& arch) {
  return arch.is_gpu() && problem.is_4_bit() && problem.columns > 0 &&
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
      const LoopPlan piece = plan_piece(problem, plan, lines, tokens, arch).plan;
      most_bytes = greater(most_bytes, piece.workspace_bytes());
      if (!plan.has(Role::kMain)) plan.add(Role::kMain, piece.main());
    }
  }
  plan.reserve(plan.panel_bytes + most_bytes);
  return plan;
}

Explanation explain_panels(const GemmProblem& problem, const Arch& arch) {
  const PanelPlan plan = plan_panels(problem, arch);
  const GemmProblem piece = plan_piece(problem, plan, plan.lines, plan.tokens, arch).problem;
  Explanation text = explain_main_loop(piece, arch);
  text.main = plan.main();
  text.workspace_bytes = plan.workspace_bytes();
  text.parameters.push_back({"panel_m", plan.tokens});
  if (!piece.is_4_bit()) {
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

void launch_panels(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                   const Product& product, const Weight4bit& weight, void* workspace,
                   const Submission& submission) {
  const bool in_loop = plan.panel_bytes == 0;
  void* rest = static_cast<char*>(workspace) + plan.panel_bytes;
  for (int64_t line = 0; line < product.rows; line += plan.lines) {
    const auto lines = static_cast<int>(lesser(product.rows - line, plan.lines));
    const MatrixStack left = in_loop ? product.left
                                     : decode_panel(gpu, problem, plan, product.left, weight, line,
                                                    lines, workspace, submission);
    for (int64_t token = 0; token < product.columns; token += plan.tokens) {
      Product part = product;
      part.rows = lines;
      part.columns = static_cast<int>(lesser(product.columns - token, plan.tokens));
      part.left = left;
      part.right.advance(part.right.index(0, token, 0), part.type);
      part.out.advance(part.out.index(0, line, token), part.out_type);
      part.bias.advance(part.bias.index(0, line, token), part.bias_type);
      const PanelPiece piece = plan_piece(problem, plan, part.rows, part.columns, gpu.arch());
      launch_main_loop(gpu, piece.problem, piece.plan, part, in_loop ? &weight : nullptr, rest,
                       submission);
    }
  }
}

}  // namespace wavefit
