// How shared memory serves a wave. An instruction is served in phases, each a fixed set of lanes. A
// phase takes as many cycles as the most distinct words that its lanes want from one bank.
#pragma once

#include <array>

#include "arch/target.h"

namespace wavefit {

inline constexpr int kInactive = -1;
using WaveAddresses = std::array<int, 64>;

struct Phases {
  int lanes;
  int banks = 32;
  LaneOrder order = LaneOrder::kConsecutive;

  // AMD's 16-byte reads take their lanes in fours from all over a half-wave.
  [[nodiscard]] int of(int lane) const {
    const auto bit = [lane](int i) { return lane >> i & 1; };
    if (order == LaneOrder::kQuadsOf8) return 4 * bit(5) + 2 * bit(3) + (bit(2) ^ bit(4));
    if (order == LaneOrder::kQuadsOf16) return 2 * bit(5) + (bit(2) ^ bit(3) ^ bit(4));
    return lane / lanes;
  }
};

// For a read of `bytes` by each lane.
Phases read_phases(const Target& target, int bytes);

// The extra cycles, beyond one for each phase.
int conflicts_under(Phases phases, int wave_size, int bytes, const WaveAddresses& addresses);

}  // namespace wavefit
