#include "backends/launch_panels.h"

#include "backends/launch_gemm.h"
#include "kernels/gemm/params.h"

namespace wavefit {
namespace {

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
      launch_gemm(gpu, piece.problem, piece.plan, part, in_loop ? &weight : nullptr, rest,
                  submission);
    }
  }
}

}  // namespace wavefit
