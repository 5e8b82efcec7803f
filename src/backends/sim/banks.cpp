// An instruction is served in phases, each a fixed set of lanes. A phase takes as many cycles as
// the most distinct words that its lanes want from one bank.
#include "backends/sim/banks.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace wavefit::sim {
namespace {

enum class Order : uint8_t { kConsecutive, kQuadsOf8, kQuadsOf16 };

struct Phases {
  int lanes;
  int banks = 32;
  Order order = Order::kConsecutive;

  // AMD's 16-byte reads take their lanes in fours from all over a half-wave.
  [[nodiscard]] int of(int lane) const {
    const auto bit = [lane](int i) { return lane >> i & 1; };
    if (order == Order::kQuadsOf8) return 4 * bit(5) + 2 * bit(3) + (bit(2) ^ bit(4));
    if (order == Order::kQuadsOf16) return 2 * bit(5) + (bit(2) ^ bit(3) ^ bit(4));
    return lane / lanes;
  }
};

int conflicts(Phases phases, int wave_size, int bytes, const WaveAddresses& addresses) {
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
    return conflicts(phases, arch.wave_size, bytes, addresses);
  };
  const int lanes = 128 / greater(bytes, 4);
  if (op != Op::kLoadShared && op != Op::kLoadSharedTransposed) return under({lanes});
  switch (arch.family) {
    case Family::kNvidia:
      // Wide reads take half the phases if neighbours read in pairs.
      return under({bytes > 4 && (partners_agree(addresses, 1) || partners_agree(addresses, 2))
                        ? 2 * lanes
                        : lanes});
    case Family::kCdna4:
      if (bytes == 16) return under({16, 64, Order::kQuadsOf16});
      // Sources disagree on narrow reads, so a layout has to pass under both accounts.
      return bytes == 8 ? under({32, 64}) : greater(under({64, 64}), under({32}));
    case Family::kCdna3:
    case Family::kRdna3:
      return under({lanes, 32, bytes == 16 ? Order::kQuadsOf8 : Order::kConsecutive});
    default: return under({lanes});
  }
}

}  // namespace wavefit::sim
