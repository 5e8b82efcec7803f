#include "ops/attention/launch.h"

#include <bit>

#include "ops/attention/instances.h"
#include "ops/common/prefetch_plan.h"

namespace wavefit {
namespace {

constexpr Instance<AttentionVariant> kMainKernels[] = {WF_ATTENTION(WF_INSTANCE)};
constexpr Instance<FloatType> kReductions[] = {WF_ATTENTION_REDUCE(WF_INSTANCE)};

// Up to this many positions, one workgroup is quicker than splits and the launch that merges them.
constexpr int kMaxUnsplit = 512;
constexpr int kMinSplit = 128;

}  // namespace

AttentionPlan plan_attention(const AttentionSizes& sizes, bool aligned, const Arch& arch) {
  AttentionPlan plan;
  const int rows = sizes.batch * sizes.heads;
  if (!arch.is_gpu() || rows == 0) return plan;
  // While units are idle, a short sequence gets a workgroup for each query head.
  const bool is_short = sizes.span <= kMaxUnsplit;
  const bool shares = aligned && sizes.type != FloatType::kFp32 && sizes.group() > 1 &&
                      (!is_short || rows > arch.compute_units);
  const int heads = shares ? 4 : 1;
  plan.lanes = static_cast<int>(std::bit_ceil(ceil_div<unsigned>(sizes.head_size, 8)));
  plan.head_tiles = ceil_div(sizes.group(), heads);
  const int tiles = sizes.batch * sizes.kv_heads * plan.head_tiles;
  plan.splits = is_short ? 1 : clamp(arch.compute_units / tiles, 1, sizes.span / kMinSplit);

  // The widest heads' partials would not fit in 64 KB.
  const int threads = kMaxAttentionThreads / (heads * plan.lanes > 64 ? 2 : 1);
  plan.add(Role::kMain,
           {.kernel = kernel_for(kMainKernels, AttentionVariant{sizes.type, heads, aligned}),
            .grid = {tiles * plan.splits},
            .threads = {threads},
            .shared_bytes = AttentionSharedMap{heads, plan.lanes}.partial(threads / 32, 0)});
  if (plan.splits > 1) {
    plan.add(Role::kFinish,
             {kernel_for(kReductions, sizes.type), {rows}, {round_up(sizes.head_size, 64)}},
             int64_t{4} * rows * plan.splits * (sizes.head_size + 2));
  }
  return plan;
}

void run_attention(Gpu* gpu, const AttentionPlan& plan, const AttentionOperands& operands,
                   void* workspace, wavefit_buffer next_weights, const Submission& submission) {
  if (gpu == nullptr) return cpu::run_attention(operands);
  if (!plan.has(Role::kMain)) return;
  Launch main = plan.main();
  const AttentionParams params = {operands,
                                  plan.lanes,
                                  plan.head_tiles,
                                  plan.splits,
                                  static_cast<float*>(workspace),
                                  plan_prefetch(next_weights, main.grid.x, gpu->arch())};
  main.grid.x += params.prefetch.workgroups;
  gpu->launch(main, params, submission);
  if (plan.has(Role::kFinish)) gpu->launch(plan.step(Role::kFinish).launch, params, submission);
}

}  // namespace wavefit
