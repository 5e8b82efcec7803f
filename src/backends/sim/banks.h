// The bank conflicts of one instruction on a target.
#pragma once

#include "backends/sim/lane.h"
#include "layout/banks.h"

namespace wavefit::sim {

// The cycles beyond the least that a wave's access of `bytes` for each lane takes.
int bank_conflicts(const Arch& arch, Op op, int bytes, const WaveAddresses& addresses);

}  // namespace wavefit::sim
