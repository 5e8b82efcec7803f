#include "ops/attention/launch.h"

#include <bit>

#include "ops/attention/instances.h"
#include "ops/common/prefetch_plan.h"

namespace wavefit {
namespace {

constexpr Instance<AttentionVariant> kMainKernels[] = {WF_SIMT_ATTENTION(WF_INSTANCE)
                                                           WF_KERNELS_attention_mma(WF_INSTANCE)};
constexpr Instance<FloatType> kReductions[] = {WF_ATTENTION_REDUCE(WF_INSTANCE)};

// Up to this many positions, one workgroup is quicker than splits and the launch that merges them.
constexpr int kMaxUnsplit = 512;
constexpr int kMinSplit = 128;

AttentionVariant choose_kernel(const AttentionSizes& sizes, bool aligned, const Arch& arch) {
  const AttentionVariant on_tensor_cores = {sizes.type, 8, aligned, sizes.head_size};
  if (arch.target.has_mma() && kernel_for(kMainKernels, on_tensor_cores) != nullptr)
    return on_tensor_cores;
  // While units are idle, a short sequence gets a workgroup for each query head.
  const bool shares = aligned && sizes.type != FloatType::kFp32 && sizes.group > 1 &&
                      (sizes.span > kMaxUnsplit || sizes.batch * sizes.heads > arch.compute_units);
  return {sizes.type, shares ? 4 : 1, aligned};
}

}  // namespace

AttentionPlan plan_attention(const AttentionSizes& sizes, bool aligned, const Arch& arch) {
  AttentionPlan plan;
  const int rows = sizes.batch * sizes.heads;
  if (!arch.is_gpu() || rows == 0) return plan;
  const AttentionVariant variant = choose_kernel(sizes, aligned, arch);
  plan.padded_size = static_cast<int>(std::bit_ceil(max<unsigned>(sizes.head_size, 8)));
  plan.head_tiles = ceil_div(sizes.group, variant.heads);
  const int tiles = sizes.batch * sizes.kv_heads * plan.head_tiles;
  plan.splits =
      sizes.span <= kMaxUnsplit ? 1 : clamp(arch.compute_units / tiles, 1, sizes.span / kMinSplit);
  const AttentionSharedMap map = {variant.heads, plan.padded_size};
  plan.add(Role::kMain, {.kernel = kernel_for(kMainKernels, variant),
                         .grid = {tiles * plan.splits},
                         .threads = {32 * variant.warps()},
                         .shared_bytes = map.partial(variant.warps() + 1, 0)});
  if (plan.splits > 1) {
    plan.add(Role::kFinish, {kernel_for(kReductions, sizes.type), {rows}, {kMaxHeadSize / 4}},
             int64_t{4} * rows * plan.splits * (plan.padded_size + 4));
  }
  return plan;
}

void run_attention(Gpu* gpu, const AttentionPlan& plan, const AttentionOperands& operands,
                   void* workspace, wavefit_buffer next_weights, const Submission& submission) {
  if (gpu == nullptr) return cpu::run_attention(operands);
  if (!plan.has(Role::kMain)) return;
  Launch main = plan.main();
  const AttentionParams params = {operands,
                                  plan.padded_size,
                                  plan.head_tiles,
                                  plan.splits,
                                  static_cast<float*>(workspace),
                                  plan_prefetch(next_weights, main.grid.x, gpu->arch())};
  main.grid.x += params.prefetch.workgroups;
  gpu->launch(main, params, submission);
  if (plan.has(Role::kFinish)) gpu->launch(plan.step(Role::kFinish).launch, params, submission);
}

}  // namespace wavefit
