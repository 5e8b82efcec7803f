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
  const auto shares = ceil_div<int64_t>(length, max(most / granule, 1) * granule);
  return static_cast<int>(min(round_up(ceil_div<int64_t>(length, shares), granule), length));
}

int64_t line_bytes(const GemmProblem& problem) {
  return 2 * round_up<int64_t>(problem.k, kLineElements);
}

bool loop_decodes(const GemmProblem& problem, const Arch& arch) {
  return problem.mma_a.aligned || shifts_weight(problem, arch);
}

bool is_one_matmul(const GemmProblem& problem) {
  return problem.batches == 1 && !problem.is_grouped();
}

// Their copy leaves half the room to a panel, if there is one, whichever axis it pads.
int tokens_at_a_time(const GemmProblem& problem, bool has_panel) {
  if (problem.mma_b.aligned || !is_one_matmul(problem)) return problem.n;
  const int64_t most = kRoomBytes / (has_panel ? 2 : 1) / line_bytes(problem);
  return even_share(problem.n,
                    problem.mma_b.mn_major() ? most / kLineElements * kLineElements : most);
}

// Some of a panel's lines times some tokens.
struct PanelPiece {
  GemmProblem problem;
  LoopPlan plan;
};

PanelPiece plan_piece(const GemmProblem& whole, const PanelPlan& panels, int lines, int tokens,
                      const Arch& arch) {
  GemmProblem problem = whole;
  problem.m = lines;
  problem.n = tokens;
  if (panels.panel_bytes > 0) problem.format.reset();
  problem.mma_a.aligned |= !problem.is_4_bit();
  if (lines == 1 || tokens == 1) problem.out_is_row_major = tokens > 1;
  const LoopPlan plan = plan_main_loop(problem, arch);
  if (!plan.has(Role::kFinish) || panels.panel_bytes + plan.workspace_bytes() <= kRoomBytes)
    return {problem, plan};
  problem.options.batch_invariant = true;  // which leaves no partial sums
  return {problem, plan_main_loop(problem, arch)};
}

Launch plan_panel_decode(int64_t vectors, int batches) {
  constexpr int64_t kMostWorkgroups = 2048;  // the kernel strides over the rest
  const int64_t across = min(ceil_div(vectors, 2 * kStridingThreads), kMostWorkgroups);
  return {.kernel = "gemm_decode_panel",
          .grid = {static_cast<int>(across), batches},
          .threads = {kStridingThreads},
          .shared_bytes = CodeTables::kBytes};
}

// Gives the panel, as an operand.
MatrixStack decode_panel(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                         const MatrixStack& stored, const Weight4bit& weight, int64_t first_line,
                         int lines, void* workspace, const Submission& submission) {
  const bool mn_major = problem.mma_a.mn_major();
  const DecodePanelParams params = {
      .weight = weight,
      .codebook = codebook(weight.code),
      .first = stored.index(0, first_line, 0),
      .from = mn_major ? stored.transposed() : stored,
      .to = {workspace, plan.panel_bytes / 2 / problem.batches, plan.pitch, 1},
      .runs = mn_major ? problem.k : lines,
      .length = mn_major ? lines : problem.k,
      .type = problem.type};
  const int64_t vectors = int64_t{params.runs} * ceil_div(params.length, 8);
  gpu.launch(plan_panel_decode(vectors, problem.batches), params, submission);
  return mn_major ? params.to.transposed() : params.to;
}

}  // namespace

bool needs_panels(const GemmProblem& problem, const Arch& arch) {
  return arch.is_gpu() && problem.is_4_bit() && problem.n > 0 && problem.type != FloatType::kFp32 &&
         (!loop_decodes(problem, arch) || (!problem.mma_b.aligned && is_one_matmul(problem)));
}

PanelPlan plan_panels(const GemmProblem& problem, const Arch& arch) {
  PanelPlan plan;
  plan.lines = problem.m;
  plan.tokens = tokens_at_a_time(problem, !loop_decodes(problem, arch));
  if (!loop_decodes(problem, arch)) {
    const int64_t copy =
        problem.mma_b.aligned ? 0 : copy_bytes(problem.mma_b, plan.tokens, problem.k);
    const int64_t room = kRoomBytes - min(copy, kRoomBytes / 2);
    const bool mn_major = problem.mma_a.mn_major();
    plan.lines = even_share(problem.m, room / (line_bytes(problem) * problem.batches) / 8 * 8);
    plan.pitch = mn_major ? round_up(plan.lines, 8) : line_bytes(problem) / 2;
    plan.panel_bytes = 2 * plan.pitch * (mn_major ? problem.k : plan.lines) * problem.batches;
  }

  int64_t most_bytes = 0;
  for (const int lines : {plan.lines, problem.m % plan.lines}) {
    for (const int tokens : {plan.tokens, problem.n % plan.tokens}) {
      const LoopPlan piece = plan_piece(problem, plan, lines, tokens, arch).plan;
      most_bytes = max(most_bytes, piece.workspace_bytes());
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
  if (plan.tokens < problem.n) {
    text.reasons.push_back(concat("a is not aligned to 16 bytes, so it goes ", plan.tokens,
                                  " rows at a time, which leaves room for a copy"));
  }
  return text;
}

void launch_panels(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                   const Matmul& matmul, const Weight4bit& weight, void* workspace,
                   const Submission& submission) {
  const bool in_loop = plan.panel_bytes == 0;
  void* rest = static_cast<char*>(workspace) + plan.panel_bytes;
  for (int64_t line = 0; line < matmul.m; line += plan.lines) {
    const auto lines = static_cast<int>(min(matmul.m - line, plan.lines));
    const MatrixStack mma_a = in_loop ? matmul.mma_a
                                      : decode_panel(gpu, problem, plan, matmul.mma_a, weight, line,
                                                     lines, workspace, submission);
    for (int64_t token = 0; token < matmul.n; token += plan.tokens) {
      Matmul part = matmul;
      part.m = lines;
      part.n = static_cast<int>(min(matmul.n - token, plan.tokens));
      part.mma_a = mma_a;
      part.mma_b.advance(part.mma_b.index(0, token, 0), part.type);
      part.out.advance(part.out.index(0, line, token), part.out_type);
      part.bias.advance(part.bias.index(0, line, token), part.bias_type);
      const PanelPiece piece = plan_piece(problem, plan, part.m, part.n, gpu.arch());
      launch_main_loop(gpu, piece.problem, piece.plan, part, in_loop ? &weight : nullptr, rest,
                       submission);
    }
  }
}

}  // namespace wavefit
