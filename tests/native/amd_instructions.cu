// One kernel for each of AMD's matrix instructions, and a pipeline of direct-to-LDS copies. They
// are both simulated and compiled.
#include "isa/isa.h"
#include "probes.h"

namespace wavefit {
namespace {

// Each lane has 32 bytes for A, then 32 for B, and 64 for its accumulators.
template <MatrixInstruction I>
struct MatrixProbe {
  using Params = ProbeParams;
  [[maybe_unused]] static constexpr int kMaxThreads = I.lanes();

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_wait();
    const int offset = 64 * isa::thread_x();
    const auto a = isa::load<Words<I.words()>>(p.in + offset);
    const auto b = isa::load<Words<I.words()>>(p.in + offset + 32);
    MatrixAccumulators<I> acc = {};
    isa::multiply_matrices<I>(acc, a, b);
    isa::store(p.out + offset, acc);
  }
};

#if !defined(__HIP__) || defined(__GFX9__)
// Three stages are in flight, and each is read as soon as it has landed.
template <int Bytes>
struct CopyProbe {
  using Params = ProbeParams;
  [[maybe_unused]] static constexpr int kMaxThreads = 64;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_wait();
    const int base = isa::shared_base();
    const int lane = isa::thread_x();
    WF_UNROLL
    for (int stage = 0; stage < 3; ++stage)
      isa::copy_wave_async<Bytes>(base + 64 * Bytes * stage, p.in + Bytes * (64 * stage + lane));
    const auto read = [&](int stage) {
      return isa::load_shared<uint32_t>(base + Bytes * (64 * stage + lane));
    };
    isa::wait_for_wave_copies<2>();
    uint32_t sum = read(0);
    isa::wait_for_wave_copies<1>();
    sum += read(1);
    isa::wait_for_wave_copies<0>();
    isa::store(p.out + 4 * lane, sum + read(2));
  }
};
#endif

}  // namespace

#define WF_PROBE(mnemonic, unit, type, m, k, ...) \
  WF_DEFINE_KERNEL(unit##_##mnemonic, MatrixProbe<WF_MATRIX_INSTRUCTION(unit, type, m, k)>)
#define WF_PROBE_BY_TYPE(mnemonic, unit, type, m, k) WF_PROBE(mnemonic##_##type, unit, type, m, k, )

#if !defined(__HIP__) || defined(__GFX9__)
WF_CDNA3_MATRIX_INSTRUCTIONS(WF_PROBE)
WF_DEFINE_KERNEL(copy_4, CopyProbe<4>)
#endif
#if !defined(__HIP__) || defined(__gfx950__)
WF_CDNA4_MATRIX_INSTRUCTIONS(WF_PROBE)
WF_CDNA4_F8F6F4_INSTRUCTIONS(WF_PROBE_BY_TYPE)
WF_DEFINE_KERNEL(copy_16, CopyProbe<16>)
#endif
#if !defined(__HIP__) || defined(__GFX11__)
WF_RDNA3_MATRIX_INSTRUCTIONS(WF_PROBE)
#endif
#if !defined(__HIP__) || defined(__GFX12__)
WF_RDNA4_MATRIX_INSTRUCTIONS(WF_PROBE)
#endif

}  // namespace wavefit
