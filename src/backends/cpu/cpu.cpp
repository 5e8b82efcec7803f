#include "backends/cpu/cpu.h"

#include <pthread.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include <atomic>

#include "backends/cpu/inner_loops.h"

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

}  // namespace wavefit::cpu
