// Runs a task of row_tasks.h. A warp takes a row. The grid's x divides its columns, so that a row's
// pieces reach memory together.
#pragma once

#include "ops/common/device/device_math.h"
#include "ops/common/device/warp.h"
#include "ops/fused/moe/row_tasks.h"

namespace wavefit::moe {

template <class Task>
struct RowKernel {
  template <FloatType Type>
  struct For {
    using Params = Task;
    static constexpr int kMaxThreads = RowTask::kThreads;
    static constexpr int kMinResident = 1;

    WF_DEVICE static void run(const Task& params) {
      const Task& task = isa::reread(params);
      isa::pdl_wait();
      isa::pdl_launch_dependents();
      constexpr int kWarps = kMaxThreads / kWarpSize;
      WF_NO_UNROLL
      for (int64_t row = isa::workgroup_y() * kWarps + isa::thread_x() / kWarpSize; row < task.rows;
           row += isa::grid_y() * kWarps) {
        task.has_vectors ? take<Task::kVector>(task, static_cast<int>(row))
                         : take<1>(task, static_cast<int>(row));
      }
    }

    template <int Width>
    WF_DEVICE static void take(const Task& task, int row) {
      const int lane = isa::thread_x() % kWarpSize;
      [[maybe_unused]] float sum = 0;
      WF_NO_UNROLL
      for (int column = (isa::workgroup_x() * kWarpSize + lane) * Width; column < task.columns;
           column += isa::grid_x() * kWarpSize * Width) {
        if constexpr (SumsRows<Task>) {
          sum += isa::reread(task).template run<DeviceMath, Storage<Type>, Width>(row, column);
        } else {
          task.template run<DeviceMath, Storage<Type>, Width>(row, column);
        }
      }
      if constexpr (SumsRows<Task>) {
        sum = warp_sum(sum);
        if (lane == 0) isa::reread(task).template finish<DeviceMath>(row, sum);
      }
    }
  };
};

}  // namespace wavefit::moe
