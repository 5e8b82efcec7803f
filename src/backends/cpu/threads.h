// Spreads tasks over OpenMP's threads, which PyTorch uses too, so the two do not compete.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "backends/cpu/cpu.h"

namespace wavefit::cpu {

// Runs task(index, thread) for each index below `count`. None may throw. Tasks that run at once
// have different threads, which are below thread_count().
template <class Task>
void run_tasks_by_thread(int64_t count, const Task& task) {
  if (count > 1 && thread_count() > 1) {
    std::atomic<int> threads = 0;
#pragma omp parallel
    {
      const int thread = threads++;
#pragma omp for schedule(static) nowait
      for (int64_t i = 0; i < count; ++i) task(i, thread);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) task(i, 0);
  }
}

template <class Task>
void run_tasks(int64_t count, const Task& task) {
  run_tasks_by_thread(count, [&](int64_t index, int /*thread*/) { task(index); });
}

// One for each thread. The caller's thread keeps them, since new pages would cost a small GEMM more
// than its work.
template <class Scratch>
Scratch* scratch_for_threads() {
  thread_local std::unique_ptr<Scratch[]> memory;
  thread_local int count = 0;
  if (memory == nullptr || count < thread_count()) {
    memory = std::make_unique_for_overwrite<Scratch[]>(thread_count());
    count = thread_count();
  }
  return memory.get();
}

}  // namespace wavefit::cpu
