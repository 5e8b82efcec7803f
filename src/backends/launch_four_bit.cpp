#include "backends/launch_four_bit.h"

#include "kernels/gemm4/params.h"
#include "kernels/quantize/params.h"

namespace wavefit {

void launch_gemm4(Gpu& gpu, const Gemm4Plan& plan, const Gemm4Operands& operands,
                  bool vector_activations, void* workspace, const Submission& submission) {
  if (plan.launch_count == 0) return;
  const Gemm4Params params = {operands, codebook(operands.weight.code), plan.phases,
                              vector_activations};
  if (plan.method == Gemm4Method::kSimt || plan.method == Gemm4Method::kUntransposed) {
    gpu.launch(plan.launches[0], params, submission);
    return;
  }
  const Gemm4TileParams tiled = {params, plan.schedule, static_cast<float*>(workspace)};
  if (plan.method == Gemm4Method::kWgmma) {
    const int64_t k = operands.k;
    const BoxedRows weights = {operands.weight.packed, operands.n, k / 2, k / 2,
                               plan.schedule.group_rows};
    // Rows past the tensor's end are slow to copy, so a box holds no more tokens than there are.
    const BoxedRows activations = {operands.a.data, operands.m, 2 * k, 2 * operands.a.row_stride,
                                   static_cast<int>(lesser(operands.m, plan.tile_tokens))};
    gpu.launch(plan.launches[0],
               Gemm4WgmmaParams{tiled, gpu.map_tensor(weights), gpu.map_tensor(activations)},
               submission);
  } else {
    gpu.launch(plan.launches[0], tiled, submission);
  }
  if (plan.schedule.splits > 1) gpu.launch(plan.launches[1], tiled, submission);
}

void launch_quantize4(Gpu& gpu, const Plan& plan, const Codec4Operands& operands, void* workspace,
                      const Submission& submission) {
  const Weight4bit& weight = operands.weight;
  ExactScales exact = {static_cast<float*>(weight.absmax), nullptr, 0};
  if (weight.nested()) {
    exact.sums = static_cast<double*>(workspace);
    exact.sum_count = plan.launches[0].grid.x;
    exact.absmax = reinterpret_cast<float*>(exact.sums + exact.sum_count);
  }
  gpu.launch(plan.launches[0], Quantize4Params{operands, exact, rounding_table(weight.code)},
             submission);
  if (weight.nested()) {
    gpu.launch(plan.launches[1], NestScalesParams{weight, exact, standard_nested_code()},
               submission);
  }
}

void launch_dequantize4(Gpu& gpu, const Plan& plan, const Codec4Operands& operands,
                        const Submission& submission) {
  if (plan.launch_count == 0) return;
  gpu.launch(plan.launches[0], Dequantize4Params{operands, codebook(operands.weight.code)},
             submission);
}

}  // namespace wavefit
