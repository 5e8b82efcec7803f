// A workgroup's shared memory, which remembers who touched each byte and when.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "backends/sim/lane.h"

namespace wavefit::sim {

// What went wrong. The workgroup adds where.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string describe(Site site);

// Two accesses are ordered if one lane made both, or a barrier that both their warps passed lies
// between. Each warp keeps a vector clock of the barriers that it knows each other has passed.
class SharedMemory {
 public:
  explicit SharedMemory(int bytes);

  void reset();

  // The warps in the mask have met at a barrier.
  void order(uint32_t warps);

  void read(int lane, void* value, int address, int bytes, Site site);
  void write(int lane, int address, const void* value, int bytes, Site site);

  // A copy's bytes may not be touched between these two.
  void start_copy(int lane, int address, const void* value, int bytes, Site site);
  void finish_copy(int lane, int address, int bytes);

 private:
  static constexpr int kMaxWarps = 32;
  static constexpr int16_t kNobody = -1;

  struct Access {
    Site site;
    uint32_t time = 0;
    int16_t lane = kNobody;
  };

  // Two readers are enough to show that some other lane has read, whichever lane writes next.
  struct Byte {
    Access write;
    std::array<Access, 2> reads;
    uint8_t value = 0;
    bool in_flight = false;
  };

  [[nodiscard]] Access now(int lane, Site site) const;
  [[nodiscard]] bool precedes(const Access& access, int lane) const;
  void check_bounds(const char* verb, int address, int bytes) const;
  void check_write_is_over(const Byte& byte, int lane, const char* verb, int address) const;

  std::vector<Byte> bytes_;
  std::array<std::array<uint32_t, kMaxWarps>, kMaxWarps> clocks_{};
};

}  // namespace wavefit::sim
