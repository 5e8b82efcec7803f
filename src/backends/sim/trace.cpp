#include "backends/sim/trace.h"

#include <algorithm>

#include "backends/sim/mnemonics.h"
#include "core/arithmetic.h"

namespace wavefit::sim {

Trace::Trace(const Arch& arch, int threads, Report& report)
    : arch_(arch), threads_(round_up(threads, arch.target.wave_size)), report_(report) {}

void Trace::record(int lane, Op op, int detail, Site site, int address) {
  const uint64_t location = uint64_t{site.line()} << 16 | site.column();
  Record& entry =
      records_[{site.file_name(), (location << 8 | static_cast<uint64_t>(op)) << 16 | detail}];
  if (entry.visits.empty()) {
    entry = {op, detail, std::vector<int>(threads_),
             std::vector<std::vector<WaveAddresses>>(threads_ / arch_.target.wave_size)};
  }
  entry.visited = true;
  const size_t visit = entry.visits[lane]++;
  if (address == kInactive) return;
  std::vector<WaveAddresses>& accesses = entry.accesses[lane / arch_.target.wave_size];
  if (visit == accesses.size()) accesses.emplace_back().fill(kInactive);
  accesses[visit][lane % arch_.target.wave_size] = address;
}

void Trace::flush() {
  for (auto& [key, entry] : records_) {
    if (!entry.visited) continue;
    entry.visited = false;
    for (auto wave = entry.visits.begin(); wave != entry.visits.end();
         wave += arch_.target.wave_size) {
      entry.instructions += *std::max_element(wave, wave + arch_.target.wave_size);
    }
    std::ranges::fill(entry.visits, 0);
    for (std::vector<WaveAddresses>& accesses : entry.accesses) {
      for (const WaveAddresses& addresses : accesses) {
        report_.bank_conflicts += bank_conflicts(arch_, entry.op, entry.detail, addresses);
      }
      accesses.clear();
    }
  }
}

void Trace::finish() {
  for (const auto& [key, entry] : records_) {
    report_.instructions[mnemonic(arch_.target, entry.op, entry.detail)] += entry.instructions;
  }
}

}  // namespace wavefit::sim
