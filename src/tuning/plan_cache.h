// A planner's search takes longer than a launch, and a model repeats a few shapes, so each thread
// caches its latest plans.
#pragma once

#include <vector>

#include "tuning/tuning.h"

namespace wavefit {

template <auto Planner, class Problem>
auto cached_plan(const Problem& problem, const Arch& arch) {
  constexpr size_t kCapacity = 64;
  struct Entry {
    Problem problem;
    Arch arch;
    uint64_t trial;
    decltype(Planner(problem, arch)) plan;
  };
  thread_local std::vector<Entry> entries;
  thread_local size_t oldest = 0;
  const uint64_t trial = trial_serial();
  for (const Entry& entry : entries) {
    if (entry.problem == problem && entry.arch == arch && entry.trial == trial) return entry.plan;
  }
  const Entry entry = {problem, arch, trial, Planner(problem, arch)};
  if (entries.size() < kCapacity) {
    entries.push_back(entry);
  } else {
    entries[oldest++ % kCapacity] = entry;
  }
  return entry.plan;
}

}  // namespace wavefit
