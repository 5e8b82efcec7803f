// Spreads tasks over OpenMP's threads, which PyTorch uses too, so the two do not compete.
#pragma once

#include <cstdint>

#include "backends/cpu/cpu.h"

namespace wavefit::cpu {

// Runs task(0) to task(count - 1), none of which may throw.
template <class Task>
void run_tasks(int64_t count, const Task& task) {
  if (count > 1 && thread_count() > 1) {
#pragma omp parallel for schedule(static)
    for (int64_t i = 0; i < count; ++i) task(i);
  } else {
    for (int64_t i = 0; i < count; ++i) task(i);
  }
}

}  // namespace wavefit::cpu
