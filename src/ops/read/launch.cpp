#include "ops/read/launch.h"
#include <cstring>
#include "backends/cpu/threads.h"
#include "ops/common/tiles.h"

namespace wavefit {

void read_memory(Gpu* gpu, const ReadParams& params, const Submission& submission) {
  const int64_t bytes = 16 * params.vectors;
  if (gpu != nullptr) {
    const Launch launch = {.kernel = "read_memory",
                           .grid = {static_cast<int>(ceil_div(bytes, StreamTile::kBytes))},
                           .threads = {StreamTile::kThreads},
                           .shared_bytes = 4 * StreamTile::kThreads};
    return gpu->launch(launch, params, submission);
  }
  constexpr int64_t kTaskBytes = 1 << 16;
  cpu::run_tasks(ceil_div(bytes, kTaskBytes), [&](int64_t task) {
    uint64_t digest = 0;
    const int64_t end = min((task + 1) * kTaskBytes, bytes);
    for (int64_t i = task * kTaskBytes; i < end; i += sizeof(digest)) {
      uint64_t word = 0;
      std::memcpy(&word, static_cast<const char*>(params.data) + i, sizeof(word));
      digest ^= word;
    }
    asm volatile("" ::"r"(digest));  // keeps the loads
  });
}

}  // namespace wavefit
