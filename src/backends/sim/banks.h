// How each family's shared memory serves a wave.
#pragma once

#include <array>

#include "backends/sim/lane.h"

namespace wavefit::sim {

inline constexpr int kInactive = -1;
using WaveAddresses = std::array<int, 64>;

// The cycles that one instruction takes beyond its least. `bytes` is each lane's.
int bank_conflicts(const Arch& arch, Op op, int bytes, const WaveAddresses& addresses);

}  // namespace wavefit::sim
