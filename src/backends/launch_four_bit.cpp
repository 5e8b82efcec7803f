#include "backends/launch_four_bit.h"

#include "kernels/quantize/params.h"

namespace wavefit {
namespace {

// Rows past the tensor's end are slow to copy, so a box holds no more tokens than there are.
BoxedRows token_boxes(const Gemm4Plan& plan, const Gemm4Operands& operands) {
  return {operands.a.data, operands.m, 2 * int64_t{operands.k}, 2 * operands.a.row_stride,
          static_cast<int>(lesser(operands.m, plan.tile_tokens))};
}

// A row of the map holds a row of each of the first `phases`.
BoxedRows weight_boxes(const Gemm4Plan& plan, const Gemm4Operands& operands, int phases) {
  const int64_t k = operands.k;
  return {operands.weight.packed, ceil_div(operands.n - phases + 1, plan.phases),
          ceil_div(phases * k, 2), plan.phases * k / 2, plan.schedule.group_rows};
}

void launch_wgmma(Gpu& gpu, const Gemm4Plan& plan, const Gemm4TileParams& tiled, void* workspace,
                  const Submission& submission) {
  const auto shifted = ShiftedTokens::of(tiled.k);
  BoxedRows tokens = token_boxes(plan, tiled);
  if (plan.shift) {
    void* copies = static_cast<char*>(workspace) + plan.sum_bytes;
    gpu.launch(*plan.shift,
               ShiftTokensParams{tiled.a, static_cast<int>(tiled.m), tiled.k, shifted, copies},
               submission);
    tokens.data = copies;
    tokens.row_bytes = tokens.stride_bytes = shifted.copy_bytes(1);
    tokens.batches = shifted.copies();
    tokens.batch_stride_bytes = shifted.copy_bytes(tiled.m);
  }
  const Gemm4WgmmaParams params = {tiled, gpu.map_tensor(weight_boxes(plan, tiled, plan.phases)),
                                   gpu.map_tensor(tokens)};
  if (plan.method == Gemm4Method::kWgmma) return gpu.launch(plan.launches[0], params, submission);
  const int longer = tiled.n % plan.phases;
  const TensorMap longer_map =
      longer > 0 ? gpu.map_tensor(weight_boxes(plan, tiled, longer)) : TensorMap{};
  gpu.launch(plan.launches[0], Gemm4PhasedParams{params, longer_map, shifted.step}, submission);
}

}  // namespace

void launch_gemm4(Gpu& gpu, const Gemm4Plan& plan, const Gemm4Operands& operands,
                  const Gemm4Experts& experts, bool vector_activations, void* workspace,
                  const Submission& submission) {
  if (plan.launch_count == 0) return;
  const Gemm4Params params = {operands, codebook(operands.weight.code), plan.phases,
                              vector_activations};
  if (plan.method == Gemm4Method::kSimt || plan.method == Gemm4Method::kUntransposed) {
    gpu.launch(plan.launches[0], params, submission);
    return;
  }
  const Gemm4TileParams tiled = {params, plan.schedule,
                                 plan.joins ? static_cast<float*>(workspace) : nullptr, experts};
  if (plan.uses_wgmma()) {
    launch_wgmma(gpu, plan, tiled, workspace, submission);
  } else {
    gpu.launch(plan.launches[0], tiled, submission);
  }
  if (plan.joins) gpu.launch(plan.launches[1], tiled, submission);
}

void launch_quantize4(Gpu& gpu, const Plan& plan, const Codec4Operands& operands, void* workspace,
                      const Submission& submission) {
  const Weight4bit& weight = operands.weight;
  ExactScales exact = {static_cast<float*>(weight.absmax), nullptr, 0};
  if (weight.nested()) {
    exact.sums = static_cast<ScaleSum*>(workspace);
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
