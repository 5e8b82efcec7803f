#include "backends/launch_gemm.h"

#include "backends/launch_hopper_gemm.h"

namespace wavefit {
namespace {

// Gives the copy, as an operand.
MatrixStack repack(Gpu& gpu, const Repack& copy, const MatrixStack& operand, int lines, int depth,
                   void* workspace, const Submission& submission) {
  const OperandForm& form = copy.form;
  const bool by_lines = form.by_lines();
  const int runs = by_lines ? depth : lines;
  const int64_t batch_elements = runs * copy.leading_stride;
  const MatrixStack to = {static_cast<char*>(workspace) + copy.offset,
                          form.batches > 1 ? batch_elements : 0, copy.leading_stride, 1};
  gpu.launch(
      copy.launch,
      RepackParams{by_lines ? operand.transposed() : operand, to, runs, by_lines ? lines : depth,
                   copy_bytes(form, lines, depth) / 16, size_of(form.type)},
      submission);
  return by_lines ? to.transposed() : to;
}

}  // namespace

void launch_gemm(Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan,
                 const ScaledProduct& product, const Weight4bit* weight, void* workspace,
                 const Submission& submission) {
  if (plan.launch_count == 0) return;
  const GemmProblem seen = plan.swapped ? problem.transposed() : problem;
  GemmParams params = {};
  const ScaledProduct ordered = plan.swapped ? product.transposed() : product;
  params.product = static_cast<const Product&>(ordered);
  params.left_encoding = ordered.left_encoding;
  params.right_encoding = ordered.right_encoding;
  params.integer_parts =
      problem.left.type == ElementType::kInt8 && problem.scale_kind == ScaleKind::kLines;
  params.schedule = plan.schedule;
  params.partial_sums = static_cast<float*>(workspace);
  if (weight != nullptr) {
    params.weight = *weight;
    params.codebook = codebook(weight->code);
  }
  MatrixStack& left = params.product.left;
  MatrixStack& right = params.product.right;
  if (plan.left_copy)
    left = repack(gpu, *plan.left_copy, left, seen.rows, seen.depth, workspace, submission);
  if (plan.right_copy)
    right = repack(gpu, *plan.right_copy, right, seen.columns, seen.depth, workspace, submission);
  if (plan.loop == MainLoop::kHopper) {
    launch_hopper_gemm(gpu, seen, plan, params, {}, nullptr, submission);
  } else {
    gpu.launch(plan.launches[0], params, submission);
  }
  if (plan.join) gpu.launch(*plan.join, params, submission);
}

}  // namespace wavefit
