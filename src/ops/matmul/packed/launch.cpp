#include "ops/matmul/packed/launch.h"

#include "ops/matmul/packed/config.h"

namespace wavefit {

void launch_packed(Gpu& gpu, const PackedPlan& plan, std::span<const PackedOperands> gemms,
                   const Submission& submission) {
  PackedParams params = {};
  params.matmul = gemms[0].matmul;
  params.schedule = plan.schedule;
  params.slices = plan.slices;
  params.stage = plan.stage;
  params.warp_bytes = plan.warp_bytes;
  params.gated = plan.gated;
  for (PackedPart& part : params.parts) part.first_tile = INT32_MAX;
  int tile = 0;
  for (size_t i = 0; i < gemms.size(); ++i) {
    const Matmul& matmul = gemms[i].matmul;
    params.parts[i] = {gemms[i].weight, matmul.out, matmul.bias, matmul.bias_type, tile};
    tile = plan.gated ? INT32_MAX : tile + ceil_div(matmul.m, plan.schedule.tile_m);
  }
  gpu.launch(plan.main(), params, submission);
}

}  // namespace wavefit
