#include "ops/transpose/launch.h"

#include "tuning/plan_cache.h"

namespace wavefit {
namespace {

template <class Params>
void launch_tiles(Gpu& gpu, const TransposePlan& plan, const Params& params,
                  const Submission& submission) {
  if (plan.tiles == 0) return;
  launch_slices(gpu, plan.main(), plan.tiles, params, submission,
                [](Params& own, int64_t first) { own.first_tile = static_cast<uint32_t>(first); });
}

}  // namespace

void transpose(Gpu* gpu, const Permutation& permutation, const TransposeOperands& operands,
               const Submission& submission) {
  if (gpu == nullptr) return cpu::transpose(permutation, operands);
  const TransposePlan plan = cached_plan<plan_transpose>(permutation, gpu->arch());
  const TransposeParams params = {operands.in,
                                  operands.out,
                                  operands.readable,
                                  plan.walk,
                                  0,
                                  operands.high_nibble_first ? 1 : 0};
  if (plan.packed) {
    launch_tiles(*gpu, plan, PackedTransposeParams{params, plan.matrix}, submission);
  } else {
    const bool whole =
        is_aligned(operands.readable.begin, 16) && is_aligned(operands.readable.end, 16);
    launch_tiles(*gpu, plan, GatherTransposeParams{params, plan.gather, whole}, submission);
  }
}

void cast_transpose(Gpu* gpu, const CastTransposeProblem& problem,
                    const CastTransposeOperands& operands, const Submission& submission) {
  if (gpu == nullptr) return cpu::cast_transpose(operands);
  const CastTransposePlan plan = plan_cast_transpose(problem, gpu->arch());
  auto* amax = reinterpret_cast<uint32_t*>(operands.amax);
  gpu->launch(plan.step(Role::kPrepareOut).launch, ClearParams{amax}, submission);
  const TransposeParams params = {
      operands.x.bytes.begin, operands.transposed, operands.x.bytes, plan.walk, 0, 0};
  launch_tiles(*gpu, plan,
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

}  // namespace wavefit
