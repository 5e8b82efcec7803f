#include "backends/launch_panels.h"

#include "backends/launch_gemm.h"
#include "kernels/gemm/params.h"

namespace wavefit {

void launch_panels(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                   const Product& product, const Weight4bit& weight, void* workspace,
                   const Submission& submission) {
  const bool by_lines = problem.left.contiguous == Contiguous::kLines;
  const MatrixStack runs = {workspace, plan.panel_bytes / 2 / problem.batches, plan.pitch, 1};
  void* rest = static_cast<char*>(workspace) + plan.panel_bytes;
  for (int64_t line = 0; line < product.rows; line += plan.lines) {
    const auto lines = static_cast<int>(lesser(product.rows - line, plan.lines));
    const DecodePanelParams decode = {.weight = weight,
                                      .codebook = codebook(weight.code),
                                      .first = product.left.index(0, line, 0),
                                      .from = by_lines ? product.left.transposed() : product.left,
                                      .to = runs,
                                      .runs = by_lines ? product.depth : lines,
                                      .length = by_lines ? lines : product.depth,
                                      .type = product.type};
    gpu.launch(
        plan_panel_decode(int64_t{decode.runs} * ceil_div(decode.length, 8), problem.batches),
        decode, submission);
    for (int64_t token = 0; token < product.columns; token += plan.tokens) {
      Product part = product;
      part.rows = lines;
      part.columns = static_cast<int>(lesser(product.columns - token, plan.tokens));
      part.left = by_lines ? runs.transposed() : runs;
      part.right.advance(part.right.index(0, token, 0), part.type);
      part.out.advance(part.out.index(0, line, token), part.out_type);
      part.bias.advance(part.bias.index(0, line, token), part.bias_type);
      const PanelPiece piece = plan_piece(problem, plan, part.rows, part.columns, gpu.arch());
      launch_gemm(gpu, piece.problem, piece.plan, part, nullptr, rest, submission);
    }
  }
}

}  // namespace wavefit
