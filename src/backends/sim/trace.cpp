#include "backends/sim/trace.h"

#include <algorithm>

#include "backends/sim/mnemonics.h"
#include "core/arithmetic.h"

namespace wavefit::sim {

Trace::Trace(const Arch& arch, int threads, Report& report)
    : arch_(arch), threads_(round_up(threads, arch.target.wave_size)), report_(report) {}

void Trace::record(int lane, Op op, int detail, Site site, int address) {
  const uint64_t place = uint64_t{site.line()} << 16 | site.column();
  Source& source =
      sources_[{site.file_name(), (place << 8 | static_cast<uint64_t>(op)) << 16 | detail}];
  if (source.visits.empty()) {
    source = {op, detail, std::vector<int>(threads_),
              std::vector<std::vector<WaveAddresses>>(threads_ / arch_.target.wave_size)};
  }
  source.visited = true;
  const size_t visit = source.visits[lane]++;
  if (address == kInactive) return;
  std::vector<WaveAddresses>& accesses = source.accesses[lane / arch_.target.wave_size];
  if (visit == accesses.size()) accesses.emplace_back().fill(kInactive);
  accesses[visit][lane % arch_.target.wave_size] = address;
}

void Trace::settle() {
  for (auto& [key, source] : sources_) {
    if (!source.visited) continue;
    source.visited = false;
    for (auto wave = source.visits.begin(); wave != source.visits.end();
         wave += arch_.target.wave_size) {
      source.instructions += *std::max_element(wave, wave + arch_.target.wave_size);
    }
    std::ranges::fill(source.visits, 0);
    for (std::vector<WaveAddresses>& accesses : source.accesses) {
      for (const WaveAddresses& addresses : accesses) {
        report_.bank_conflicts += bank_conflicts(arch_, source.op, source.detail, addresses);
      }
      accesses.clear();
    }
  }
}

void Trace::finish() {
  for (const auto& [key, source] : sources_) {
    report_.instructions[mnemonic(arch_.target, source.op, source.detail)] += source.instructions;
  }
}

}  // namespace wavefit::sim
