// The instruction wrappers of the simulator. Include isa/isa.h, not this file.
//
// nvidia.h and amd.h say what each one does. Here each also takes its caller's source line, which
// names it in faults and tells one instruction from another.
#pragma once

#include <cmath>
#include <cstring>

#include "backends/cpu/convert.h"
#include "backends/sim/lane.h"

#define WF_DEFINE_KERNEL(name, ...) \
  static const sim::Registration registered_##name(#name, sim::entry_of<__VA_ARGS__>);

#define WF_SITE sim::Site site = sim::Site::current()

namespace wavefit::isa {

template <template <Target> class Kernel>
struct ForTarget {
  using Params = Kernel<kAmpere>::Params;

  template <size_t Row = 0>
  static void run(const Params& params) {
    if (sim::arch().target == kTargets[Row]) return Kernel<kTargets[Row]>::run(params);
    if constexpr (Row + 1 < std::size(kTargets)) run<Row + 1>(params);
  }
};

template <class Params>
const Params& reread(const Params& params) {
  return params;  // NOLINT(bugprone-return-const-ref-from-parameter): they outlive the kernel
}

template <class T>
T opaque(T value) {
  return value;
}
template <int N>
Words<N> opaque_words(const Words<N>& words) {
  return words;
}
inline int opaque_uniform(int value) { return value; }

// Position in the launch.

inline int thread_x() { return sim::position().thread.x; }
inline int thread_y() { return sim::position().thread.y; }
inline int thread_z() { return sim::position().thread.z; }
inline int thread_index() { return sim::position().index; }
inline int thread_count() { return static_cast<int>(sim::position().threads.count()); }
inline int workgroup_x() { return sim::position().workgroup.x; }
inline int workgroup_y() { return sim::position().workgroup.y; }
inline int grid_x() { return sim::position().grid.x; }
inline int grid_y() { return sim::position().grid.y; }

// Ordering.

inline void barrier(WF_SITE) { sim::barrier(sim::kWholeWorkgroup, thread_count(), site); }
inline void team_barrier(int team, int threads, WF_SITE) { sim::barrier(team, threads, site); }
inline void warp_barrier(WF_SITE) { sim::barrier(sim::kOwnWarp, kWarpSize, site); }
inline void keep_order() {}
inline void pdl_wait() { sim::pdl_wait(); }
inline void pdl_launch_dependents() {}

// Global memory.

inline const void* zeros() { return sim::kZeros; }

template <class T>
T load(const void* address, WF_SITE) {
  T value;
  sim::load_global(&value, address, sizeof(T), site);
  return value;
}

template <class T>
void store(void* address, const T& value, WF_SITE) {
  sim::store_global(address, &value, sizeof(T), site);
}

template <class T>
T load_uniform(const void* address, WF_SITE) {
  return load<T>(address, site);
}

template <class T>
T load_if(bool inside, const void* address, WF_SITE) {
  sim::count_bounds_check();
  return inside ? load<T>(address, site) : T{};
}

template <class T>
const T* opaque_address(const T* address) {
  return address;
}

inline Words<4> load_once(bool inside, const void* address, WF_SITE) {
  return load_if<Words<4>>(inside, address, site);
}

inline Words<4> load_once_reading_ahead(bool inside, const void* address, WF_SITE) {
  return load_once(inside, address, site);
}

template <class T>
void store_if(bool inside, void* address, const T& value, WF_SITE) {
  sim::count_bounds_check();
  if (inside) store(address, value, site);
}

inline void atomic_max(uint32_t* address, uint32_t value, WF_SITE) {
  sim::atomic_max(address, value, site);
}
inline void prefetch_line(const void* /*address*/) {}

// Shared memory.

inline int shared_base() { return 0; }

template <class T>
T load_shared(int address, WF_SITE) {
  T value;
  sim::load_shared(&value, address, sizeof(T), site);
  return value;
}

template <class T>
void store_shared(int address, const T& value, WF_SITE) {
  sim::store_shared(address, &value, sizeof(T), site);
}

inline void copy_async(int address, const void* source, WF_SITE) {
  sim::copy_async(address, source, site);
}
inline void copy_async_if(bool inside, int address, const void* source, WF_SITE) {
  sim::count_bounds_check();
  sim::copy_async(address, inside ? source : sim::kZeros, site);
}
inline void copy_when(bool wanted, int address, const void* source, WF_SITE) {
  if (wanted) copy_async(address, source, site);
}
inline void copy_reading_ahead_when(bool wanted, int address, const void* source, WF_SITE) {
  copy_when(wanted, address, source, site);
}
inline void copy_through_l1_when(bool wanted, bool inside, int address, const void* source,
                                 WF_SITE) {
  if (wanted) copy_async_if(inside, address, source, site);
}
inline void commit_copies() { sim::commit_copies(); }

template <int Pending>
void wait_for_copies(WF_SITE) {
  sim::wait_for_copies(Pending, site);
}

template <int Bytes>
void copy_wave_async(int wave_address, const void* source, WF_SITE) {
  sim::copy_wave_async(wave_address, source, Bytes, site);
}

template <int Bytes>
void copy_wave_async_if(bool inside, int wave_address, const void* source, WF_SITE) {
  sim::count_bounds_check();
  sim::copy_wave_async(wave_address, inside ? source : sim::kZeros, Bytes, site);
}

template <int Pending>
void wait_for_wave_copies(WF_SITE) {
  sim::wait_for_copies(Pending, site);
}

inline Words<4> load_matrices(int address, WF_SITE) {
  Words<4> result;
  sim::load_matrices(result.items, address, false, site);
  return result;
}

inline Words<4> load_matrices_transposed(int address, WF_SITE) {
  Words<4> result;
  sim::load_matrices(result.items, address, true, site);
  return result;
}

template <class T>
T load_shared_alone(int address, WF_SITE) {
  return load_shared<T>(address, site);
}

inline Words<2> load_shared_transposed(int address, WF_SITE) {
  Words<2> result;
  sim::load_shared_transposed(result.items, address, site);
  return result;
}

// Exchanges.

inline int uniform(int value, WF_SITE) { return sim::require_uniform(value, kWarpSize, site); }
inline int wave_uniform(int value, WF_SITE) {
  return sim::require_uniform(value, sim::arch().target.wave_size, site);
}

template <class T>
T shuffle(T value, int lane, WF_SITE) {
  T result;
  sim::shuffle(&result, &value, sizeof(T), lane, kWarpSize, site);
  return result;
}

template <class T>
T wave_shuffle(T value, int lane, WF_SITE) {
  T result;
  sim::shuffle(&result, &value, sizeof(T), lane, sim::arch().target.wave_size, site);
  return result;
}

template <class T>
T shuffle_xor(T value, int mask, WF_SITE) {
  return isa::shuffle(value, thread_index() % kWarpSize ^ mask, site);
}

// Arithmetic. Only what a kernel's design depends on is counted.

inline uint32_t dot4(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xFFU) * (b >> shift & 0xFFU);
  return sum;
}

inline uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector, WF_SITE) {
  sim::count(sim::Op::kPermute, site);
  const uint64_t both = uint64_t{b} << 32 | a;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (both >> (selector >> 4 * i & 7U) * 8 & 0xFFU) << 8 * i;
  return result;
}

inline uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t bits) {
  return (uint64_t{high} << 32 | low) >> bits % 32;
}
inline float fma(float a, float b, float c) { return std::fma(a, b, c); }
inline float rounded_product(float a, float b) { return a * b; }
inline float exp2(float value) { return std::exp2(value); }
inline float reciprocal(float value) { return 1.0F / value; }
inline float rsqrt(float value) { return 1.0F / std::sqrt(value); }
inline float saturate(float value) { return value > 0.0F ? min(value, 1.0F) : 0.0F; }

using cpu::to_float;

template <class T>
uint32_t round_pair(float low, float high) {
  return cpu::round_to<T>(low).bits | uint32_t{cpu::round_to<T>(high).bits} << 16;
}

template <class T>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [](uint32_t bits) { return to_float(T{static_cast<uint16_t>(bits)}); };
  return round_pair<T>(fma(half(a), half(b), half(c)),
                       fma(half(a >> 16), half(b >> 16), half(c >> 16)));
}

template <class T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(a, b, 0x80008000U);
}

template <class T>
uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(b, round_pair<T>(-1.0F, -1.0F), a);
}

inline uint32_t repeat_half(uint32_t pair, int half) {
  return (pair >> 16 * half & 0xFFFFU) * 0x10001U;
}

inline uint32_t and_xor(uint32_t word, uint32_t mask, uint32_t bits) {
  return (word & mask) ^ bits;
}

inline uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  return (ones & mask) | (zeros & ~mask);
}

inline bool has_dot2() { return sim::arch().target.has_dot2; }

template <class T>
float dot2(uint32_t a, uint32_t b, float sum, WF_SITE) {
  sim::count(std::is_same_v<T, Bf16> ? sim::Op::kDot2Bf16 : sim::Op::kDot2Fp16, site);
  const auto half = [](uint32_t bits) { return to_float(T{static_cast<uint16_t>(bits)}); };
  return sum + (half(a) * half(b) + half(a >> 16) * half(b >> 16));
}

inline constexpr bool kConvertsToFp8 = false;

template <bool E4m3>
uint32_t round_pair_to_fp8(float low, float high);
Words<2> e4m3_to_fp16(uint32_t bytes);

template <class T>
void mma_16x8x16(Vector<float, 4>& acc, const Words<4>& a, uint32_t b0, uint32_t b1, WF_SITE) {
  const uint32_t b[] = {b0, b1};
  sim::mma_sync(std::is_same_v<T, Bf16> ? MatrixType::kBf16 : MatrixType::kFp16,
                {acc.items, a.items, b}, site);
}

inline void mma_16x8x32(Vector<int32_t, 4>& acc, const Words<4>& a, uint32_t b0, uint32_t b1,
                        WF_SITE) {
  const uint32_t b[] = {b0, b1};
  sim::mma_sync(MatrixType::kInt8, {acc.items, a.items, b}, site);
}

template <MatrixInstruction I>
void multiply_matrices(MatrixAccumulators<I>& acc, const Words<I.words()>& a,
                       const Words<I.words()>& b, WF_SITE) {
  sim::multiply_matrices(I, {acc.items, a.items, b.items}, site);
}

}  // namespace wavefit::isa

#undef WF_SITE
