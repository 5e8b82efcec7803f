// Copies its own argument to device memory.
#pragma once

#include "isa/isa.h"
#include "ops/matmul/common/params.h"

namespace wavefit {

// The grid is one workgroup.
struct GemmUpload {
  using Params = UploadParams;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    isa::pdl_wait();
    WF_NO_UNROLL
    for (int i = isa::thread_x(); i < p.count; i += kMaxThreads) isa::store(p.to + i, p.words[i]);
  }
};

}  // namespace wavefit
