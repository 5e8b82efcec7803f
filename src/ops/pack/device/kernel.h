#pragma once

#include "ops/common/device/access.h"
#include "ops/common/tiles.h"
#include "ops/pack/tasks.h"

namespace wavefit {

// The grid covers a task's items along x, and strides over its rows along y.
template <class Task>
struct PackKernel {
  using Params = Task;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 2;

  WF_DEVICE static void run(const Params& task) {
    isa::pdl_launch_dependents();
    isa::pdl_wait();
    const int item = isa::workgroup_x() * isa::thread_count() + isa::thread_x();
    WF_NO_UNROLL
    for (int64_t row = isa::workgroup_y(); row < task.count() && item < task.width();
         row += isa::grid_y())
      isa::reread(task).template run<DeviceAccess>(row, item);
  }
};

}  // namespace wavefit
