#include "ops/matmul/packed/launch.h"

#include "formats/packed_reader.h"
#include "ops/matmul/common/rounded_codebook.h"
#include "ops/matmul/packed/config.h"

namespace wavefit {
namespace {

Codebook codebook_of(const QuantizedWeight& weight, FloatType type) {
  if (!weight.packed) return rounded_codebook(weight.bnb.code, type);
  Codebook e2m1 = {};
  for (uint32_t code = 0; code < 16; ++code) e2m1.values[code] = e2m1_value(code);
  return e2m1;
}

}  // namespace

PackedParams packed_params(const PackedPlan& plan, std::span<const PackedOperands> gemms) {
  PackedParams params = {};
  params.matmul = gemms[0].matmul;
  params.schedule = plan.schedule;
  params.slices = plan.slices;
  params.stage = plan.stage;
  params.warp_bytes = plan.warp_bytes;
  params.gated = plan.gated;
  if (plan.method == PackedMethod::kWave || !gemms[0].weight.packed)
    params.codebook = codebook_of(gemms[0].weight, params.matmul.type);
  for (PackedPart& part : params.parts) part.first_tile = INT32_MAX;
  int tile = 0;
  for (size_t i = 0; i < gemms.size(); ++i) {
    const Matmul& matmul = gemms[i].matmul;
    const QuantizedWeight& weight = gemms[i].weight;
    params.parts[i] = {
        weight.packed ? *weight.packed : PackedWeight::of({}, matmul.batches, matmul.m, matmul.k),
        matmul.out,
        matmul.bias,
        matmul.bias_type,
        tile,
        weight.bnb};
    tile = plan.gated ? INT32_MAX : tile + ceil_div(matmul.m, plan.schedule.tile_m);
  }
  return params;
}

void launch_packed(Gpu& gpu, const PackedPlan& plan, std::span<const PackedOperands> gemms,
                   const Submission& submission) {
  gpu.launch(plan.main(), packed_params(plan, gemms), submission);
}

}  // namespace wavefit
