#include "ops/pack/launch.h"

#include "backends/cpu/access.h"
#include "backends/cpu/threads.h"
#include "ops/common/striding.h"
#include "ops/pack/cpu.h"

namespace wavefit {
namespace {

template <class Task>
void run(Gpu* gpu, const char* kernel, const Task& task, const Submission& submission) {
  if (task.count() == 0 || task.width() == 0) return;
  if (gpu != nullptr) {
    const int threads = min(round_up(task.width(), 64), kStridingThreads);
    const int grid_x = ceil_div(task.width(), threads);
    const Launch launch = {
        kernel, striding_grid(grid_x, task.count(), threads, gpu->arch()), {threads}};
    return gpu->launch(launch, task, submission);
  }
  constexpr int kTaskItems = 1024;
  const int parts = ceil_div(task.width(), kTaskItems);
  cpu::run_tasks(task.count() * parts, [&](int64_t index) {
    const Task own = task;  // which no store can alias
    const auto first = static_cast<int>(index % parts * kTaskItems);
    for (int item = first; item < min(first + kTaskItems, own.width()); ++item)
      own.template run<cpu::Access>(index / parts, item);
  });
}

}  // namespace

void pack(Gpu* gpu, const PackSource& source, const PackedWeight& to,
          const Submission& submission) {
  if (to.columns == 0) return;
  if (gpu == nullptr) {
    cpu::pack_codes({source, to});
  } else {
    run(gpu, "pack_codes", PackCodes{source, to}, submission);
  }
  run(gpu, "pack_scales", PackScales{source, to}, submission);
}

void unpack(Gpu* gpu, const Unpack& task, const Submission& submission) {
  run(gpu, "unpack", task, submission);
}

void dequantize_packed(Gpu* gpu, const DequantizePacked& task, const Submission& submission) {
  if (gpu == nullptr) return cpu::dequantize_packed(task);
  run(gpu, "dequantize_packed", task, submission);
}

}  // namespace wavefit
