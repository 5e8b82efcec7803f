#include "backends/cpu/cpu.h"

#include <pthread.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include <atomic>
#include <cstring>

#include "backends/cpu/inner_loops.h"
#include "backends/cpu/threads.h"

namespace wavefit::cpu {
namespace {

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
std::atomic<bool> forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

const std::string& name() {
  static const std::string text = std::string("CPU with ") + inner_loops().name;
  return text;
}

int thread_count() {
#ifdef _OPENMP
  if (!forked) return omp_get_max_threads();
#endif
  return 1;
}

void read_memory(const void* data, int64_t bytes) {
  constexpr int64_t kTaskBytes = 1 << 16;
  run_tasks(ceil_div(bytes, kTaskBytes), [&](int64_t task) {
    uint64_t digest = 0;
    const int64_t end = lesser((task + 1) * kTaskBytes, bytes);
    for (int64_t i = task * kTaskBytes; i < end; i += sizeof(digest)) {
      uint64_t word = 0;
      std::memcpy(&word, static_cast<const char*>(data) + i, sizeof(word));
      digest ^= word;
    }
    asm volatile("" ::"r"(digest));  // keeps the loads
  });
}

}  // namespace wavefit::cpu
