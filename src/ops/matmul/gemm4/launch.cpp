#include "ops/matmul/gemm4/launch.h"

#include "ops/matmul/common/rounded_codebook.h"
#include "ops/matmul/gemm4/params.h"

namespace wavefit {
namespace {

// TMA is slow on rows past the tensor's end, so a box holds no more tokens than there are.
TmaShape token_shape(const Gemm4Plan& plan, const Gemm4Operands& operands) {
  return {operands.a.data, operands.m, 2 * int64_t{operands.k}, 2 * operands.a.row_stride,
          plan.tokens_held(operands.m)};
}

// A row of the map is one weight row from each of the first `classes` alignment classes.
TmaShape weight_shape(const Gemm4Plan& plan, const Gemm4Operands& operands, int classes) {
  const int64_t k = operands.k;
  return {operands.weight.packed, ceil_div(operands.n - classes + 1, plan.classes),
          ceil_div(classes * k, 2), plan.classes * k / 2, plan.schedule.tile_rows};
}

void launch_wgmma(Gpu& gpu, const Gemm4Plan& plan, const Gemm4TileParams& tiled, void* workspace,
                  const Submission& submission) {
  const auto shifted = ShiftedTokens::of(tiled.k);
  TmaShape tokens = token_shape(plan, tiled);
  if (plan.has(Role::kPrepareB)) {
    const Step& shift = plan.step(Role::kPrepareB);
    void* copies = shift.memory(workspace);
    gpu.launch(shift.launch,
               ShiftTokensParams{tiled.a, static_cast<int>(tiled.m), tiled.k, shifted, copies},
               submission);
    tokens.data = copies;
    tokens.row_bytes = tokens.stride_bytes = shifted.copy_bytes(1);
    tokens.batches = shifted.copies();
    tokens.batch_stride_bytes = shifted.copy_bytes(tiled.m);
  }
  const Gemm4WgmmaParams params = {tiled, gpu.map_tensor(weight_shape(plan, tiled, plan.classes)),
                                   gpu.map_tensor(tokens)};
  if (plan.method == Gemm4Method::kWgmma) return gpu.launch(plan.main(), params, submission);
  const int longer = tiled.n % plan.classes;
  const TensorMap longer_map =
      longer > 0 ? gpu.map_tensor(weight_shape(plan, tiled, longer)) : TensorMap{};
  gpu.launch(plan.main(), Gemm4UnalignedParams{params, longer_map, shifted.step}, submission);
}

Codebook codebook_for(const Gpu& gpu, const Gemm4Problem& problem, const Gemm4Plan& plan,
                      const Weight4bit& weight) {
  const bool in_fp32 = plan.method == Gemm4Method::kUntransposed ||
                       (plan.method == Gemm4Method::kSimt && !gpu.arch().target.has_dot2);
  return rounded_codebook(weight.code, in_fp32 ? FloatType::kFp32 : problem.type);
}

}  // namespace

Gemm4Operands gemm4_operands(const Matmul& matmul, const Weight4bit& weight, bool transpose) {
  return {.a = matmul.activations(),
          .weight = weight,
          .bias = {matmul.bias.data, matmul.bias.row_stride, matmul.bias_type},
          .out = {matmul.out.data, matmul.out.column_stride, matmul.out.row_stride},
          .m = matmul.n,
          .n = matmul.batches * matmul.m,
          .k = matmul.k,
          .type = matmul.type,
          .transpose = transpose,
          .epilogue = matmul.epilogue};
}

void launch_merged(Gpu& gpu, const Gemm4Problem& problem, const Gemm4Plan& plan,
                   std::span<const Gemm4Operands> gemms, const Submission& submission) {
  const auto merged = [&]<class Base>(const Base& base) {
    Merged<Base> params = {base, {}, problem.gated, plan.up_table};
    int tile = 0;
    int column = 0;
    for (MergedWeight& each : params.weights) each.first_tile = INT32_MAX;
    for (size_t i = 0; i < gemms.size(); ++i) {
      params.weights[i] = {gemms[i].weight, gemms[i].bias, gemms[i].n, tile, column};
      tile = problem.gated ? INT32_MAX : tile + ceil_div(gemms[i].n, plan.schedule.tile_rows);
      column += gemms[i].n;
    }
    return params;
  };
  const Gemm4Params params = {gemms[0], codebook_for(gpu, problem, plan, gemms[0].weight), 1,
                              problem.vector_activations};
  if (plan.method == Gemm4Method::kSimt) return gpu.launch(plan.main(), merged(params), submission);
  const Gemm4TileParams tiled = {params, plan.schedule, nullptr, {}};
  if (!plan.uses_wgmma()) return gpu.launch(plan.main(), merged(tiled), submission);
  Gemm4MergedWgmmaParams mapped = {
      merged(Gemm4WgmmaParams{tiled, {}, gpu.map_tensor(token_shape(plan, tiled))}), {}};
  for (size_t i = 0; i < gemms.size(); ++i)
    mapped.weight_maps[i] = gpu.map_tensor(weight_shape(plan, gemms[i], 1));
  gpu.launch(plan.main(), mapped, submission);
}

void launch_gemm4(Gpu& gpu, const Gemm4Problem& problem, const Gemm4Plan& plan,
                  const Matmul& matmul, const Weight4bit& weight, void* workspace,
                  const Submission& submission) {
  if (!plan.has(Role::kMain)) return;
  const Gemm4Operands operands = gemm4_operands(matmul, weight, problem.transpose);
  const Gemm4Experts experts = {matmul.ends, problem.experts, problem.experts > 0 ? problem.n : 0,
                                matmul.bias.batch_stride};
  const Gemm4Params params = {operands, codebook_for(gpu, problem, plan, weight), plan.classes,
                              problem.vector_activations};
  if (plan.method == Gemm4Method::kSimt || plan.method == Gemm4Method::kUntransposed) {
    gpu.launch(plan.main(), params, submission);
    return;
  }
  const Gemm4TileParams tiled = {
      params, plan.schedule,
      plan.reduces ? static_cast<float*>(plan.step(Role::kFinish).memory(workspace)) : nullptr,
      experts};
  if (plan.uses_wgmma()) {
    launch_wgmma(gpu, plan, tiled, workspace, submission);
  } else {
    gpu.launch(plan.main(), tiled, submission);
  }
  if (plan.reduces) gpu.launch(plan.step(Role::kFinish).launch, tiled, submission);
}

}  // namespace wavefit
