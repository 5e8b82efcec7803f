// Reads memory and keeps nothing. Its time is the floor for a GEMM that reads those bytes.
#pragma once

#include "isa/isa.h"
#include "ops/common/tiles.h"
#include "ops/read/params.h"

namespace wavefit {

struct ReadMemory {
  using Params = ReadParams;
  static constexpr int kMaxThreads = StreamTile::kThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_wait();
    const int64_t first = int64_t{isa::workgroup_x()} * (StreamTile::kBytes / 16) + isa::thread_x();
    uint32_t digest = 0;
    WF_UNROLL
    for (int i = 0; i < StreamTile::kVectors; ++i) {
      const int64_t index = min(first + i * kMaxThreads, p.vectors - 1);
      const auto vector = isa::load<Words<4>>(static_cast<const Words<4>*>(p.data) + index);
      digest ^= vector[0] ^ vector[1] ^ vector[2] ^ vector[3];
    }
    // The store keeps the loads from being optimised away.
    isa::store_shared(isa::shared_base() + 4 * isa::thread_x(), digest);
  }
};

}  // namespace wavefit
