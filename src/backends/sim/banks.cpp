#include "backends/sim/banks.h"

#include "core/arithmetic.h"

namespace wavefit::sim {
namespace {

bool partners_agree(const WaveAddresses& addresses, int distance) {
  for (int lane = 0; lane < 32; ++lane) {
    const int other = addresses[lane ^ distance];
    if (addresses[lane] != other && addresses[lane] != kInactive && other != kInactive)
      return false;
  }
  return true;
}

}  // namespace

int bank_conflicts(const Arch& arch, Op op, int bytes, const WaveAddresses& addresses) {
  const auto under = [&](Phases phases) {
    return conflicts_under(phases, arch.target.wave_size, bytes, addresses);
  };
  const int lanes = 128 / max(bytes, 4);
  if (op != Op::kLoadShared && op != Op::kLoadSharedTransposed) return under({lanes});
  // NVIDIA's wide reads take half the phases if neighbours read in pairs.
  if (arch.target.has_mma() && bytes > 4 &&
      (partners_agree(addresses, 1) || partners_agree(addresses, 2)))
    return under({2 * lanes});
  const int conflicts = under(read_phases(arch.target, bytes));
  // Sources disagree on gfx950's narrow reads, so a layout has to pass under both models.
  return arch.target.banks == 64 && bytes < 8 ? max(conflicts, under({32})) : conflicts;
}

}  // namespace wavefit::sim
