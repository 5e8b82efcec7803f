// Merges the operations of single lanes into the instructions of their waves.
//
// Lanes run one at a time. The n-th time that each lane of a wave reaches a source line counts as
// one instruction. That is exact unless lanes of a wave skip different iterations of a loop.
#pragma once

#include <unordered_map>
#include <vector>

#include "backends/sim/banks.h"
#include "backends/sim/report.h"

namespace wavefit::sim {

class Trace {
 public:
  Trace(const Arch& arch, int threads, Report& report);

  // `address` is in shared memory, for an operation that can conflict.
  void record(int lane, Op op, int detail, Site site, int address = kInactive);

  // Counts what is recorded, and clears it. Call it where all lanes have converged.
  void flush();

  // Adds all flushed instructions to the report.
  void finish();

 private:
  struct Key {
    const char* file;
    uint64_t rest;

    bool operator==(const Key&) const = default;
  };

  struct KeyHash {
    size_t operator()(const Key& key) const { return std::hash<uint64_t>()(key.rest); }
  };

  struct Record {
    Op op;
    int detail;
    std::vector<int> visits;                           // of each lane
    std::vector<std::vector<WaveAddresses>> accesses;  // of each wave
    int64_t instructions = 0;
    bool visited = false;
  };

  const Arch& arch_;
  int threads_;
  Report& report_;
  std::unordered_map<Key, Record, KeyHash> records_;
};

}  // namespace wavefit::sim
