#include "arch/banks.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace wavefit {

Phases read_phases(Family family, int bytes) {
  if (family == Family::kCdna4)
    return bytes == 16 ? Phases{16, 64, LaneOrder::kQuadsOf16} : Phases{bytes == 8 ? 32 : 64, 64};
  const bool in_quads = bytes == 16 && (family == Family::kCdna3 || family == Family::kRdna3);
  return {128 / greater(bytes, 4), 32, in_quads ? LaneOrder::kQuadsOf8 : LaneOrder::kConsecutive};
}

int conflicts_under(Phases phases, int wave_size, int bytes, const WaveAddresses& addresses) {
  int total = 0;
  for (int phase = 0; phase < wave_size / phases.lanes; ++phase) {
    std::array<uint8_t, 64> depths{};
    std::array<std::array<int, 64>, 64> wanted;  // for each bank, its distinct words
    int deepest = 1;
    for (int lane = 0; lane < wave_size; ++lane) {
      if (addresses[lane] == kInactive || phases.of(lane) != phase) continue;
      for (int word = addresses[lane] / 4; word <= (addresses[lane] + bytes - 1) / 4; ++word) {
        const int bank = word % phases.banks;
        int* end = wanted[bank].data() + depths[bank];
        if (std::find(wanted[bank].data(), end, word) != end) continue;
        *end = word;
        deepest = greater(deepest, ++depths[bank]);
      }
    }
    total += deepest - 1;
  }
  return total;
}

}  // namespace wavefit
