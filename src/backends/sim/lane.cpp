// A lane's memory operations, barriers and exchanges.
#include <algorithm>
#include <cstring>

#include "backends/sim/workgroup.h"
#include "core/arithmetic.h"
#include "core/error.h"

namespace wavefit::sim {
namespace {

constexpr int kWidest = 16;

bool within(std::span<const Footprint> footprints, uintptr_t address, int bytes) {
  return std::ranges::any_of(footprints, [&](const Footprint& range) {
    return address >= range.begin && address + bytes <= range.end;
  });
}

void check_global(Workgroup& group, const void* pointer, int bytes, int alignment, bool writes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto fault = [&](const char* kind, const char* why) {
    return Fault(
        concat(kind, ": it ", writes ? "writes " : "reads ", bytes, " bytes at ", pointer, why));
  };
  if (group.lane().before_pdl_wait)
    throw fault("missing wait", " before it has waited for earlier kernels");
  if (!within(group.memory.written, address, bytes) &&
      (writes || !within(group.memory.read, address, bytes))) {
    throw fault("out of bounds",
                writes ? ", outside the call's outputs" : ", outside the call's operands");
  }
  if (address % alignment != 0) throw fault("misaligned", "");
  group.lane().touched_memory = true;
  group.stored |= writes;
}

void access_global(const void* address, int bytes, Op op, Site site) {
  Workgroup& group = Workgroup::current();
  const int lane = group.at(site).position.index;
  if (address != kZeros || op != Op::kLoadGlobal)
    check_global(group, address, bytes, min(bytes, kWidest), op != Op::kLoadGlobal);
  for (int done = 0; done < bytes; done += kWidest)
    group.trace.record(lane, op, min(bytes, kWidest), site);
}

void start_copy(Workgroup& group, int address, const void* source, int bytes, int alignment) {
  Lane& lane = group.lane();
  if (source != kZeros) check_global(group, source, bytes, alignment, false);
  // Each write is as wide as the alignment.
  for (int done = 0; done < bytes; done += alignment) {
    group.shared.start_copy(lane.position.index, address + done,
                            static_cast<const uint8_t*>(source) + done, alignment, lane.site);
  }
  lane.copies.push_back({address, bytes, lane.committed_groups});
}

void require_support(bool supported, const char* instruction) {
  if (!supported) throw Fault(concat("unsupported: this target has no ", instruction));
}

int require_same(Workgroup& group, int lanes, int value) {
  for (const void* other : group.rendezvous(lanes, &value)) {
    if (*static_cast<const int*>(other) != value)
      throw Fault("divergence: lanes disagree on a value that must be uniform");
  }
  return value;
}

struct Origin {
  int lane;
  int element;
};

// Each lane reads `Elements` of 16 bits, and gets as many of all that `lanes` lanes have read.
template <int Elements, class OriginOf>
void read_and_exchange(uint32_t* words, int address, Op op, int lanes, Site site,
                       const OriginOf& origin_of) {
  struct Row {
    uint32_t* words;
    uint16_t data[Elements];
  } own = {words, {}};
  Workgroup& group = Workgroup::current();
  const int index = group.at(site).position.index;
  group.shared.read(index, own.data, address, sizeof(own.data), site);
  group.trace.record(index, op, sizeof(own.data), site, address);
  const auto rows = group.rendezvous(lanes, &own);
  for (int lane = 0; lane < std::ssize(rows); ++lane) {
    uint16_t received[Elements];
    for (int element = 0; element < Elements; ++element) {
      const Origin origin = origin_of(lane, element);
      received[element] = static_cast<Row*>(rows[origin.lane])->data[origin.element];
    }
    std::memcpy(static_cast<Row*>(rows[lane])->words, received, sizeof(received));
  }
}

}  // namespace

const Position& position() { return Workgroup::current().lane().position; }
const Arch& arch() { return Workgroup::current().arch; }
void count(Op op, Site site) { Workgroup::current().trace.record(position().index, op, 0, site); }
void count_bounds_check() { ++Workgroup::current().report.guarded_accesses; }
void pdl_wait() { Workgroup::current().lane().before_pdl_wait = false; }

void barrier(int team, int threads, Site site) {
  Workgroup& group = Workgroup::current();
  group.at(site);
  if (team != kOwnWarp) count(Op::kBarrier, site);
  group.barrier(team, threads);
}

void load_global(void* value, const void* address, int bytes, Site site) {
  access_global(address, bytes, Op::kLoadGlobal, site);
  std::memcpy(value, address, bytes);
}

void store_global(void* address, const void* value, int bytes, Site site) {
  access_global(address, bytes, Op::kStoreGlobal, site);
  std::memcpy(address, value, bytes);
}

void atomic_max(uint32_t* address, uint32_t value, Site site) {
  access_global(address, sizeof(value), Op::kAtomicMax, site);
  *address = max(*address, value);
}

void load_shared(void* value, int address, int bytes, Site site) {
  Workgroup& group = Workgroup::current();
  const int lane = group.at(site).position.index;
  group.shared.read(lane, value, address, bytes, site);
  group.trace.record(lane, Op::kLoadShared, bytes, site, address);
}

void store_shared(int address, const void* value, int bytes, Site site) {
  Workgroup& group = Workgroup::current();
  const int lane = group.at(site).position.index;
  group.shared.write(lane, address, value, bytes, site);
  group.trace.record(lane, Op::kStoreShared, bytes, site, address);
}

void load_matrices(uint32_t* words, int address, bool transposed, Site site) {
  const Op op = transposed ? Op::kLoadMatricesTransposed : Op::kLoadMatrices;
  require_support(arch().target.has_mma(), "ldmatrix");
  read_and_exchange<8>(words, address, op, 32, site, [transposed](int lane, int element) {
    const int row = lane / 4;
    const int column = lane % 4 * 2 + element % 2;
    const int first = element / 2 * 8;
    return transposed ? Origin{first + column, row} : Origin{first + row, column};
  });
}

void load_shared_transposed(uint32_t* words, int address, Site site) {
  require_support(arch().target.has_transposing_read, "transposing LDS read");
  read_and_exchange<4>(words, address, Op::kLoadSharedTransposed, 64, site,
                       [](int lane, int element) {
                         return Origin{lane / 16 * 16 + 4 * element + lane % 16 / 4, lane % 4};
                       });
}

void copy_async(int address, const void* source, Site site) {
  Workgroup& group = Workgroup::current();
  const int lane = group.at(site).position.index;
  require_support(group.arch.target.has_mma(), "cp.async");
  start_copy(group, address, source, kWidest, kWidest);
  group.trace.record(lane, Op::kCopyAsync, kWidest, site, address);
}

void copy_wave_async(int wave_address, const void* source, int bytes, Site site) {
  Workgroup& group = Workgroup::current();
  const int lane = group.at(site).position.index;
  const Target& target = group.arch.target;
  require_support(target.copies_by_wave && bytes <= target.async_copy_bytes,
                  "direct-to-LDS load of this width");
  require_same(group, 64, wave_address);
  start_copy(group, wave_address + lane % 64 * bytes, source, bytes, 4);
  group.trace.record(lane, Op::kCopyAsync, bytes, site);
  commit_copies();  // the hardware counts instructions
}

void commit_copies() { ++Workgroup::current().lane().committed_groups; }

void wait_for_copies(int pending, Site site) {
  Workgroup& group = Workgroup::current();
  Lane& lane = group.at(site);
  group.trace.record(lane.position.index, Op::kWaitForCopies, pending, site);
  while (!lane.copies.empty() && lane.copies.front().group < lane.committed_groups - pending) {
    group.shared.finish_copy(lane.position.index, lane.copies.front().address,
                             lane.copies.front().bytes);
    lane.copies.pop_front();
  }
}

void shuffle(void* result, const void* value, int bytes, int lane, int lanes, Site site) {
  struct Request {
    void* result;
    const void* value;
    int lane;
  } own = {result, value, lane};
  Workgroup& group = Workgroup::current();
  const int index = group.at(site).position.index;
  if (lane < 0 || lane >= lanes)
    throw Fault(
        concat("out of bounds: it reads lane ", lane, " of a ", lanes == 32 ? "warp" : "wave"));
  for (int done = 0; done < bytes; done += 4) group.trace.record(index, Op::kShuffle, 0, site);
  const auto requests = group.rendezvous(lanes, &own);
  for (const void* entry : requests) {
    const auto& request = *static_cast<const Request*>(entry);
    std::memcpy(request.result, static_cast<const Request*>(requests[request.lane])->value, bytes);
  }
}

int require_uniform(int value, int lanes, Site site) {
  Workgroup& group = Workgroup::current();
  group.at(site);
  return require_same(group, lanes, value);
}

}  // namespace wavefit::sim
