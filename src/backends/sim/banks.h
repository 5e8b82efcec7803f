// The bank conflicts of one instruction on a target.
#pragma once

#include "arch/banks.h"
#include "backends/sim/lane.h"

namespace wavefit::sim {

// The cycles beyond the least that a wave's access of `bytes` for each lane takes.
int bank_conflicts(const Arch& arch, Op op, int bytes, const WaveAddresses& addresses);

}  // namespace wavefit::sim
