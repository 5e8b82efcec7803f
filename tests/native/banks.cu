// One shared-memory access by each lane, at the address that the input gives it.
#include "isa/isa.h"
#include "probes.h"

namespace wavefit {
namespace {

// The argument is the access's bytes, plus 100 for a store. 200 is ldmatrix.
struct BankProbe {
  using Params = ProbeParams;
  [[maybe_unused]] static constexpr int kMaxThreads = 64;
  [[maybe_unused]] static constexpr int kMinResident = 1;
  static constexpr int kSharedBytes = 8192;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_wait();
    const int base = isa::shared_base();
    const int address = base + isa::load<int>(p.in + 4 * isa::thread_x());
    for (int i = 4 * isa::thread_x(); i < kSharedBytes; i += 4 * isa::thread_count())
      isa::store_shared(base + i, i);
    isa::barrier();
    Words<4> result = {};
    if (p.argument == 200) result = isa::load_matrices(address);
    access<1>(p.argument, address, result);
    access<2>(p.argument, address, result);
    access<4>(p.argument, address, result);
    isa::store(p.out + 16 * isa::thread_x(), result);
  }

  template <int Count>
  WF_DEVICE static void access(int argument, int address, Words<4>& result) {
    if (argument == 100 + 4 * Count) isa::store_shared(address, Words<Count>{});
    if (argument != 4 * Count) return;
    const auto words = isa::load_shared<Words<Count>>(address);
    WF_UNROLL
    for (int i = 0; i < Count; ++i) result[i] = words[i];
  }
};

}  // namespace

WF_DEFINE_KERNEL(bank_probe, BankProbe)

}  // namespace wavefit
