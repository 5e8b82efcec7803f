#include "backends/launch_gemm_list.h"

#include <cstring>

#include "backends/launch_gemm.h"
#include "backends/launch_hopper_gemm.h"

namespace wavefit {

void upload(Gpu& gpu, std::span<const std::byte> bytes, void* to, const Submission& submission) {
  UploadParams params = {static_cast<uint64_t*>(to), 0, {}};
  while (!bytes.empty()) {
    const size_t size = lesser(bytes.size(), sizeof(params.words));
    std::memcpy(params.words, bytes.data(), size);
    params.count = static_cast<int64_t>(size / sizeof(uint64_t));
    gpu.launch({Kernel::gemm_upload, {}, {kGemmHelperThreads}}, params, submission);
    params.to += params.count;
    bytes = bytes.subspan(size);
  }
}

void launch_gemm_list(Gpu& gpu, const ListLaunch& launch, void* workspace,
                      const Submission& submission) {
  const GemmPlan& plan = launch.plan;
  if (!launch.problem.list) {
    launch_gemm(gpu, launch.problem, plan, launch.entries.front(), nullptr, workspace, submission);
    return;
  }
  std::vector<Product> table = launch.entries;
  if (plan.swapped) {
    for (Product& entry : table) entry = entry.transposed();
  }
  upload(gpu, std::as_bytes(std::span(table)), workspace, submission);

  const GemmProblem seen = plan.swapped ? launch.problem.transposed() : launch.problem;
  GemmParams params = {};
  params.product = table.front();
  params.product.rows = seen.rows;
  params.product.columns = seen.columns;
  params.product.depth = seen.depth;
  params.product.batches = seen.batches;
  params.schedule = plan.schedule;
  params.list = static_cast<const Product*>(workspace);
  if (plan.loop == MainLoop::kHopper) {
    launch_hopper_gemm(gpu, seen, plan, params, table,
                       static_cast<char*>(workspace) + launch.table_bytes(), submission);
  } else {
    gpu.launch(plan.launches[0], params, submission);
  }
}

}  // namespace wavefit
