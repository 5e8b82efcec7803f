#include "backends/launch_transpose.h"

#include "kernels/quantize/params.h"

namespace wavefit {
namespace {

// The launch's grid may be only a slice of the workgroups.
template <class Params, class SetFirst>
void launch_slices(Gpu& gpu, Launch launch, int64_t workgroups, Params params,
                   const Submission& submission, const SetFirst& set_first) {
  for (int64_t first = 0; first < workgroups; first += launch.grid.x) {
    launch.grid.x = static_cast<int>(lesser(workgroups - first, launch.grid.x));
    set_first(params, first);
    gpu.launch(launch, params, submission);
  }
}

template <class Params>
void launch_tiles(Gpu& gpu, const TransposePlan& plan, const Params& params,
                  const Submission& submission) {
  launch_slices(gpu, plan.launches[0], plan.tiles, params, submission,
                [](Params& own, int64_t first) { own.first_tile = static_cast<uint32_t>(first); });
}

}  // namespace

void launch_transpose(Gpu& gpu, const TransposePlan& plan, const TransposeOperands& operands,
                      const Submission& submission) {
  const TransposeParams params = {operands.in,
                                  operands.out,
                                  operands.readable,
                                  plan.walk,
                                  0,
                                  operands.high_nibble_first ? 1 : 0};
  if (plan.packed) {
    launch_tiles(gpu, plan, PackedTransposeParams{params, plan.matrix}, submission);
  } else {
    launch_tiles(gpu, plan, GatherTransposeParams{params, plan.gather}, submission);
  }
}

void launch_cast_transpose(Gpu& gpu, const CastTransposePlan& plan,
                           const CastTransposeOperands& operands, const Submission& submission) {
  auto* amax = reinterpret_cast<uint32_t*>(operands.amax);
  gpu.launch(plan.clear, ClearParams{amax}, submission);
  const TransposeParams params = {
      operands.x.bytes.begin, operands.transposed, operands.x.bytes, plan.walk, 0, 0};
  launch_tiles(gpu, plan,
               CastTransposeParams{{params, plan.matrix},
                                   operands.plain,
                                   operands.x.elements(),
                                   plan.share,
                                   operands.scale_address,
                                   operands.scale,
                                   amax,
                                   format_of(operands.x.target)},
               submission);
}

void launch_quantize8(Gpu& gpu, const Quantize8Plan& plan, const Quantize8Operands& operands,
                      void* workspace, const Submission& submission) {
  Quantize8Params params = {operands.a.bytes,
                            operands.out,
                            operands.scales,
                            static_cast<uint32_t*>(workspace),
                            plan.grid,
                            format_of(operands.a.target),
                            Quantize8Pass::kBoth,
                            0};
  for (int i = 0; i < plan.launch_count; ++i) {
    if (plan.launch_count > 1)
      params.pass = i == 0 ? Quantize8Pass::kMeasure : Quantize8Pass::kRound;
    launch_slices(
        gpu, plan.launches[i], ceil_div(plan.grid.count, plan.grid.teams()), params, submission,
        [](Quantize8Params& own, int64_t first) { own.first_region = first * own.grid.teams(); });
  }
}

}  // namespace wavefit
