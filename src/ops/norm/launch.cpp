#include "ops/norm/launch.h"

#include "ops/common/prefetch_plan.h"
#include "ops/norm/instances.h"

namespace wavefit {
namespace {

constexpr Instance<RowVariant> kInstances[] = {WF_KERNELS_norm(WF_INSTANCE)};

bool has_whole_octets(const Matrix& matrix, int element_bytes) {
  return matrix.column_stride == 1 && matrix.row_stride % 8 == 0 &&
         is_aligned(matrix.data, min(8 * element_bytes, 16));
}

}  // namespace

void run_rows(Gpu* gpu, const RowOperands& operands, wavefit_buffer next_weights,
              const Submission& submission) {
  if (operands.rows == 0) return;
  if (gpu == nullptr) return cpu::run_rows(operands);
  const Arch& arch = gpu->arch();
  const int bytes = size_of(operands.type);
  const bool aligned = operands.columns % 8 == 0 && has_whole_octets(operands.x, bytes) &&
                       has_whole_octets(operands.factor, bytes) &&
                       has_whole_octets(operands.out, operands.scales == nullptr ? bytes : 1);
  // Few rows want the least latency, and many want more loads in flight for each thread.
  const int per_thread = operands.rows > arch.compute_units ? 16 : 8;
  const int threads =
      clamp(round_up(ceil_div(operands.columns, per_thread), 64), 64, kMaxRowThreads);
  const auto workgroups = static_cast<int>(min(operands.rows, 1 << 20));
  const Prefetch prefetch = plan_prefetch(next_weights, workgroups, arch);
  const Launch launch = {
      .kernel = kernel_for(kInstances, RowVariant{operands.type, operands.op, aligned}),
      .grid = {workgroups + prefetch.workgroups},
      .threads = {threads},
      .shared_bytes = 2 * 4 * 32};
  gpu->launch(launch, RowParams{operands, prefetch}, submission);
}

}  // namespace wavefit
