#include "ops/fused/moe/steps.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "backends/cpu/access.h"
#include "backends/cpu/threads.h"
#include "backends/devices.h"
#include "ops/fused/moe/instances.h"
#include "ops/matmul/cpu/gemm.h"
#include "ops/matmul/hopper/plan.h"
#include "ops/quantize/launch.h"
#include "tuning/plan_cache.h"

namespace wavefit::moe {
namespace {

// As an allocator's, so that GEMMs read whole cache lines.
constexpr int kAlignment = 256;

// Stands in for the workspace, so that plans see its alignment.
alignas(kAlignment) char no_workspace;

struct CpuMath : cpu::Access {
  static float exp2(float value) { return std::exp2(value); }
  static float reciprocal(float value) { return 1 / value; }
};

template <class Task>
const char* kernel_of(FloatType /*type*/) {
  return "moe_scatter";
}

#define WF_KERNEL_OF(name, Task)                                                    \
  template <>                                                                       \
  const char* kernel_of<Task>(FloatType type) {                                     \
    constexpr Instance<FloatType> kEach[] = {WF_MOE_ROWS(WF_INSTANCE, name, Task)}; \
    return kernel_for(kEach, type);                                                 \
  }
WF_KERNEL_OF(activate, Activate)
WF_KERNEL_OF(sum, Sum)
WF_KERNEL_OF(sum_slots, SumSlots)
WF_KERNEL_OF(activate_backward, ActivateBackward)
WF_KERNEL_OF(sum_experts, SumExperts)
#undef WF_KERNEL_OF

template <class Task, class T, int Width>
void run_on_cpu(const Task& task) {
  cpu::run_tasks(task.rows, [&](int64_t index) {
    const auto row = static_cast<int>(index);
    [[maybe_unused]] float sum = 0;
    for (int column = 0; column < task.columns; column += Width) {
      if constexpr (SumsRows<Task>) {
        sum += task.template run<CpuMath, T, Width>(row, column);
      } else {
        task.template run<CpuMath, T, Width>(row, column);
      }
    }
    if constexpr (SumsRows<Task>) task.template finish<CpuMath>(row, sum);
  });
}

void sort_on_cpu(const SortParams& p) {
  const Routing& routing = p.routing;
  std::vector<int32_t> next(routing.experts);
  for (int slot = 0; slot < routing.slots(); ++slot) {
    p.places[slot] = routing.expert<CpuMath>(slot);
    if (p.places[slot] >= 0) ++next[p.places[slot]];
  }
  std::inclusive_scan(next.begin(), next.end(), p.ends);
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (int slot = 0; slot < routing.slots(); ++slot) {
    if (p.places[slot] >= 0) p.places[slot] = next[p.places[slot]]++;
  }
}

// On Hopper a GEMM takes a fifth less time with one scale for a token, and e4m3 has the range.
bool rounds_by_blocks(const Experts& experts, const Arch& arch) {
  const ElementType weight = experts.encoding.type;
  return experts.scale_kind == ScaleKind::kBlocks &&
         !(arch.has_wgmma && has_tile_scales(weight, input_type(weight)));
}

Type8 rounded_type(const Experts& experts) {
  const ElementType element = input_type(experts.encoding.type);
  if (element == ElementType::kInt8) return Type8::kInt8;
  return is_fnuz(element) ? Type8::kE4m3fnuz : Type8::kE4m3fn;
}

}  // namespace

Steps::Steps(Gpu* gpu, bool bounds) : gpu_(gpu), bounds_(bounds), buffers_(&no_workspace) {}

int64_t Steps::workspace_bytes() const {
  return taken_ + gemm_bytes_ == 0 ? 0 : kAlignment + taken_ + gemm_bytes_;
}

Steps Steps::running(void* workspace, const Submission& submission) const {
  Steps steps(gpu_, false);
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  steps.runs_ = true;
  steps.buffers_ = static_cast<char*>(workspace) + (round_up(address, kAlignment) - address);
  steps.gemm_workspace_ = steps.buffers_ + taken_;
  steps.submission_ = submission;
  return steps;
}

void* Steps::take(int64_t bytes) {
  char* start = runs_ ? buffers_ + taken_ : buffers_;
  taken_ += round_up(bytes, kAlignment);
  return start;
}

void Steps::sort(const SortParams& params) const {
  if (!runs_) return;
  if (gpu_ == nullptr) return sort_on_cpu(params);
  const int threads = clamp(round_up(params.routing.slots() / 8, 64), 64, SortParams::kMaxThreads);
  launch({"moe_sort", {params.routing.experts}, {threads}, 8 * 32}, params);
}

template <class Task>
void Steps::run(const Task& task, FloatType type) const {
  if (!runs_ || task.rows == 0 || (task.columns == 0 && !SumsRows<Task>)) return;
  if (gpu_ == nullptr) {
    return with_type(type, [&]<class T>(T) {
      task.has_vectors ? run_on_cpu<Task, T, Task::kVector>(task) : run_on_cpu<Task, T, 1>(task);
    });
  }
  // Columns are divided only as far as it takes to give every unit many workgroups.
  const int grid_y = min(ceil_div(task.rows, RowTask::kThreads / 32), kMaxGridY);
  const int turns = ceil_div(task.columns, 32 * (task.has_vectors ? Task::kVector : 1));
  const int wanted = SumsRows<Task> ? 1 : ceil_div(32 * gpu_->arch().compute_units, grid_y);
  const int grid_x = turns == 0 ? 1 : ceil_div(turns, ceil_div(turns, wanted));
  launch({kernel_of<Task>(type), {grid_x, grid_y}, {RowTask::kThreads}}, task);
}

template void Steps::run(const Scatter&, FloatType) const;
template void Steps::run(const Sum&, FloatType) const;
template void Steps::run(const SumSlots&, FloatType) const;
template void Steps::run(const Activate&, FloatType) const;
template void Steps::run(const ActivateBackward&, FloatType) const;
template void Steps::run(const SumExperts&, FloatType) const;

Rounded Steps::round(const void* rows, int count, FloatType type, const Experts& experts) {
  const bool by_blocks = rounds_by_blocks(experts, arch_of(gpu_));
  const int row_scales = by_blocks ? ceil_div(experts.k, kScaleBlock) : 1;
  const int64_t elements = int64_t{count} * experts.k;
  const Rounded rounded = {take<uint8_t>(elements), take<float>(int64_t{count} * row_scales),
                           row_scales};
  if (!runs_) return rounded;
  const Scaling scaling = by_blocks ? Scaling::kBlock1x128 : Scaling::kRow;
  const auto* first = static_cast<const uint8_t*>(rows);
  const FloatMatrices a = {
      {first, first + elements * size_of(type)}, 1, count, experts.k, type, rounded_type(experts)};
  quantize8(gpu_, plan_quantize8({1, count, experts.k, type, scaling}, arch_of(gpu_)),
            {a, scaling, rounded.values, rounded.scales, {}}, nullptr, submission_);
  return rounded;
}

bool Steps::rounds_at_once(const void* rows, FloatType type, const Experts& experts) const {
  return gpu_ != nullptr && !bounds_ && type != FloatType::kFp32 && is_aligned(rows, 16) &&
         !rounds_by_blocks(experts, gpu_->arch()) && experts.k % RoundParams::kVector == 0 &&
         experts.k <= RoundParams::kMaxThreads * RoundParams::kThreadElements;
}

void Steps::round_at_once(RoundParams given, int count, FloatType type,
                          const Experts& experts) const {
  constexpr Instance<FloatType> kEach[] = {WF_MOE_ROUND(WF_INSTANCE)};
  given.format = format_of(rounded_type(experts));
  const int threads = round_up(ceil_div(given.columns, RoundParams::kThreadElements), 64);
  launch({kernel_for(kEach, type), {count}, {threads}, threads / 32 * 4}, given);
}

void Steps::gemm(const MatmulOperands& operands, bool batch_invariant) {
  const MatmulProblem problem = operands.problem(MatmulOp::kGrouped, {batch_invariant});
  gemm(problem, gpu_ == nullptr ? MatmulPlan() : cached_plan<plan_matmul>(problem, gpu_->arch()),
       operands);
}

bool Steps::activated_gemm(MatmulOperands operands, const Activation& activation, void* out,
                           bool batch_invariant) {
  ScaledMatmul& matmul = operands.matmul;
  if (gpu_ != nullptr && bounds_ && gpu_->arch().has_wgmma)
    take(int64_t{gpu_->arch().compute_units} * HopperShape{}.gate_bytes());
  if (gpu_ == nullptr || bounds_ || matmul.out_type != FloatType::kBf16) return false;
  const MatmulProblem problem = operands.problem(MatmulOp::kGrouped, {batch_invariant});
  MatmulPlan plan = cached_plan<plan_matmul>(problem, gpu_->arch());
  auto* loop = std::get_if<LoopPlan>(&plan.route);
  // The later kernels of other plans would not know of the activation.
  if (loop == nullptr || plan.fp32.has(Role::kMain) || !plan.gather.steps().empty()) return false;
  if (!loop->hopper) return false;
  HopperShape& shape = *loop->hopper;
  const GemmProblem seen = loop->swap_ab ? problem.transposed() : GemmProblem(problem);
  if (!fuse_activation(seen, activation, *loop, shape)) return false;
  shape.gates = take<char>(int64_t{loop->main().grid.x} * shape.gate_bytes());
  matmul.out.data = out;
  (matmul.ragged == Ragged::kM ? matmul.out.row_stride : matmul.out.column_stride) /= 2;
  gemm(problem, plan, operands);
  return true;
}

void Steps::gemm(const MatmulProblem& problem, const MatmulPlan& plan,
                 const MatmulOperands& operands) {
  if (runs_) return run_matmul(gpu_, problem, plan, operands, gemm_workspace_, submission_);
  const bool has_bound = bounds_ && gpu_ != nullptr;
  gemm_bytes_ =
      max(gemm_bytes_, has_bound ? workspace_bound(problem, gpu_->arch()) : plan.workspace_bytes);
}

void Steps::mixed_gemm(const ScaledMatmul& matmul, FloatType weight_type) const {
  if (runs_) cpu::mixed_gemm(matmul, weight_type);
}

}  // namespace wavefit::moe
