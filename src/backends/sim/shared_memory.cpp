#include "backends/sim/shared_memory.h"

#include <algorithm>
#include <string_view>

#include "core/arithmetic.h"
#include "core/error.h"

namespace wavefit::sim {

std::string describe(Site site) {
  const std::string_view path = site.file_name();
  const size_t ops = path.rfind("src/ops/");
  return concat(path.substr(ops == std::string_view::npos ? path.rfind('/') + 1 : ops), ":",
                site.line());
}

SharedMemory::SharedMemory(int bytes) : bytes_(bytes) {}

void SharedMemory::reset() {
  std::ranges::fill(bytes_, Byte{});
  clocks_ = {};
}

void SharedMemory::order(uint32_t warps) {
  std::array<uint32_t, kMaxWarps> joined{};
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if ((warps >> warp & 1U) == 0) continue;
    ++clocks_[warp][warp];
    std::ranges::transform(joined, clocks_[warp], joined.begin(),
                           [](uint32_t a, uint32_t b) { return max(a, b); });
  }
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if ((warps >> warp & 1U) != 0) clocks_[warp] = joined;
  }
}

SharedMemory::Access SharedMemory::now(int lane, Site site) const {
  return {site, clocks_[lane / 32][lane / 32], static_cast<int16_t>(lane)};
}

bool SharedMemory::precedes(const Access& access, int lane) const {
  const int other = access.lane;
  return other == kNobody || other == lane || access.time < clocks_[lane / 32][other / 32];
}

void SharedMemory::check_bounds(const char* verb, int address, int bytes) const {
  if (address < 0 || static_cast<size_t>(address) + bytes > bytes_.size()) {
    throw Fault(concat("out of bounds: it ", verb, " ", bytes, " bytes at ", address, " of ",
                       bytes_.size(), " in shared memory"));
  }
  if (address % bytes != 0)
    throw Fault(
        concat("misaligned: it ", verb, " ", bytes, " bytes at ", address, " in shared memory"));
}

void SharedMemory::check_write_is_over(const Byte& byte, int lane, const char* verb,
                                       int address) const {
  if (!byte.in_flight && precedes(byte.write, lane)) return;
  throw Fault(concat(byte.in_flight ? "missing wait" : "race", ": it ", verb, " shared byte ",
                     address, ", which lane ", byte.write.lane,
                     byte.in_flight ? " is still copying from " : " wrote with no barrier since ",
                     describe(byte.write.site)));
}

void SharedMemory::read(int lane, void* value, int address, int bytes, Site site) {
  check_bounds("reads", address, bytes);
  const Access access = now(lane, site);
  for (int i = 0; i < bytes; ++i) {
    Byte& byte = bytes_[address + i];
    if (byte.write.lane == kNobody) {
      throw Fault(concat("unwritten: it reads shared byte ", address + i,
                         ", which nothing wrote before, or not ahead of a barrier"));
    }
    check_write_is_over(byte, lane, "reads", address + i);
    // The second entry prefers a reader from another warp than the first's.
    auto& [first, second] = byte.reads;
    if (precedes(first, lane)) {
      first = access;
    } else if (precedes(second, lane) || second.lane / 32 == first.lane / 32) {
      second = access;
    }
    static_cast<uint8_t*>(value)[i] = byte.value;
  }
}

void SharedMemory::write(int lane, int address, const void* value, int bytes, Site site) {
  check_bounds("writes", address, bytes);
  for (int i = 0; i < bytes; ++i) {
    Byte& byte = bytes_[address + i];
    check_write_is_over(byte, lane, "writes", address + i);
    for (const Access& read : byte.reads) {
      if (precedes(read, lane)) continue;
      throw Fault(concat("race: it writes shared byte ", address + i, ", which lane ", read.lane,
                         " read with no barrier since ", describe(read.site)));
    }
    byte = {now(lane, site), {}, static_cast<const uint8_t*>(value)[i]};
  }
}

void SharedMemory::start_copy(int lane, int address, const void* value, int bytes, Site site) {
  write(lane, address, value, bytes, site);
  for (int i = 0; i < bytes; ++i) bytes_[address + i].in_flight = true;
}

void SharedMemory::finish_copy(int lane, int address, int bytes) {
  for (int i = 0; i < bytes; ++i) {
    Byte& byte = bytes_[address + i];
    byte.in_flight = false;
    byte.write = now(lane, byte.write.site);
  }
}

}  // namespace wavefit::sim
