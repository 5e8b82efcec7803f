// Quantises to 8 bits, to the same bits as the GPU kernels.
#include "ops/common/cpu_regions.h"
#include "ops/quantize/launch.h"

namespace wavefit::cpu {
namespace {

void round_region(const Quantize8Operands& operands, const Region& region, float scale) {
  const Format8 format = format_of(operands.a.target);
  for_each_element(operands.a, region, [&](int64_t offset, float value) {
    operands.out[offset] = format.type == Type8::kInt8 ? round_to_int8(value / scale)
                                                       : round_to_fp8(value / scale, format);
  });
}

}  // namespace

void quantize8(const Quantize8Operands& operands, const RegionGrid& grid) {
  const Format8 format = format_of(operands.a.target);
  if (operands.scaling == Scaling::kTensor) {
    const float scale = *operands.scales = scale_for(amax_of(operands.a), format);
    for_each_share(operands.a, [&](const Region& share) { round_region(operands, share, scale); });
    return;
  }
  run_tasks(grid.count, [&](int64_t index) {
    const Region region = grid.region(index);
    const float amax = amax_of(operands.a, region);
    const StaticScales& given = operands.static_scales;
    operands.scales[index] =
        given.data == nullptr ? scale_for(amax, format)
                              : StaticScales::of_row(given.data[given.per_row ? index : 0], amax);
    round_region(operands, region, operands.scales[index]);
  });
}

}  // namespace wavefit::cpu
