// The counters of a simulation. docs/dev/simulator.md defines each.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace wavefit::sim {

struct Report {
  std::vector<const char*> kernels;
  int64_t workgroups = 0;
  int64_t idle_workgroups = 0;
  int64_t idle_lanes = 0;
  int64_t bank_conflicts = 0;
  int64_t guarded_accesses = 0;
  std::map<std::string, int64_t> instructions;
};

}  // namespace wavefit::sim
