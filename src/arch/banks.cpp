#include "arch/banks.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace wavefit {

Phases read_phases(const Target& target, int bytes) {
  return {4 * target.banks / max(bytes, 4), target.banks,
          bytes == 16 ? target.read_order : LaneOrder::kConsecutive};
}

int conflicts_under(Phases phases, int wave_size, int bytes, const WaveAddresses& addresses) {
  int total = 0;
  for (int phase = 0; phase < wave_size / phases.lanes; ++phase) {
    std::array<uint8_t, 64> ways{};
    std::array<std::array<int, 64>, 64> wanted;  // for each bank, its distinct words
    int worst = 1;
    for (int lane = 0; lane < wave_size; ++lane) {
      if (addresses[lane] == kInactive || phases.of(lane) != phase) continue;
      for (int word = addresses[lane] / 4; word <= (addresses[lane] + bytes - 1) / 4; ++word) {
        const int bank = word % phases.banks;
        int* end = wanted[bank].data() + ways[bank];
        if (std::find(wanted[bank].data(), end, word) != end) continue;
        *end = word;
        worst = max(worst, ++ways[bank]);
      }
    }
    total += worst - 1;
  }
  return total;
}

}  // namespace wavefit
