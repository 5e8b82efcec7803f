// Kernels that are wrong on purpose. Each is right when its argument is 0. A comment marks the line
// that the simulator has to name.
#include "isa/isa.h"
#include "probes.h"

namespace wavefit {
namespace {

// The faults occur in workgroup 1 of a launch of 128 threads.
template <void (*Body)(const ProbeParams&, int, bool)>
struct Injected {
  using Params = ProbeParams;

  static void run(const Params& p) {
    isa::pdl_wait();
    Body(p, isa::thread_x(), p.argument != 0 && isa::workgroup_x() == 1);
  }
};

void global_read(const ProbeParams& p, int lane, bool wrong) {
  isa::load<int>(p.in + 4 * (lane + (wrong ? 1 : 0)));  // global_read
}

void global_write(const ProbeParams& p, int lane, bool wrong) {
  uint8_t* target = wrong && lane == 9 ? const_cast<uint8_t*>(p.in) : p.out;
  isa::store(target + lane, uint8_t{1});  // global_write
}

void global_alignment(const ProbeParams& p, int lane, bool wrong) {
  isa::load<Words<4>>(p.in + (wrong && lane == 70 ? 8 : 16));  // global_alignment
}

void shared_bounds(const ProbeParams& /*p*/, int lane, bool wrong) {
  isa::store_shared(16 * (lane + (wrong ? 1 : 0)), Words<4>{});  // shared_bounds
}

void shared_alignment(const ProbeParams& /*p*/, int lane, bool wrong) {
  isa::store_shared(16 * lane + (wrong && lane == 3 ? 2 : 0), lane);  // shared_alignment
}

void unwritten(const ProbeParams& /*p*/, int lane, bool wrong) {
  if (!wrong || lane != 40) isa::store_shared(4 * lane, lane);
  isa::barrier();
  isa::load_shared<int>(4 * (lane ^ 1));  // unwritten
}

void read_after_write(const ProbeParams& /*p*/, int lane, bool wrong) {
  isa::store_shared(4 * lane, lane);
  wrong ? isa::warp_barrier() : isa::barrier();
  isa::load_shared<int>(4 * (lane % 32));  // read_after_write
}

void write_after_read(const ProbeParams& /*p*/, int lane, bool wrong) {
  isa::store_shared(4 * lane, lane);
  isa::barrier();
  isa::load_shared<int>(4 * 100);
  if (!wrong) isa::barrier();
  if (lane == 100) isa::store_shared(4 * lane, 0);  // write_after_read
}

void early_read(const ProbeParams& p, int lane, bool wrong) {
  const bool nvidia = sim::arch().target.has_mma();
  for (int stage = 0; stage < 2; ++stage) {
    if (!nvidia) isa::copy_wave_async<4>(1024 * stage + lane / 64 * 256, p.in + 4 * lane);
    if (nvidia && lane < 32) isa::copy_async(1024 * stage + 16 * lane, p.in + 16 * lane);
    if (nvidia) isa::commit_copies();
  }
  isa::wait_for_copies<1>();
  isa::barrier();
  if (lane == 5) isa::load_shared<int>(wrong ? 1024 : 0);  // early_read
}

void skipped_barrier(const ProbeParams& /*p*/, int lane, bool wrong) {
  if (wrong && lane >= 96) return;
  isa::barrier();  // skipped_barrier
}

void split_barrier(const ProbeParams& /*p*/, int lane, bool wrong) {
  if (wrong && lane < 64) isa::barrier();
  if (!wrong || lane >= 64) isa::barrier();  // split_barrier
}

struct NoPdlWait {
  using Params = ProbeParams;

  static void run(const Params& p) {
    if (p.argument == 0 || isa::workgroup_x() != 1) isa::pdl_wait();
    isa::load<int>(p.in);  // early_start
  }
};

}  // namespace

#define WF_INJECT(name) WF_DEFINE_KERNEL(name, Injected<name>)
WF_INJECT(global_read)
WF_INJECT(global_write)
WF_INJECT(global_alignment)
WF_INJECT(shared_bounds)
WF_INJECT(shared_alignment)
WF_INJECT(unwritten)
WF_INJECT(read_after_write)
WF_INJECT(write_after_read)
WF_INJECT(early_read)
WF_INJECT(skipped_barrier)
WF_INJECT(split_barrier)
WF_DEFINE_KERNEL(early_start, NoPdlWait)

}  // namespace wavefit
