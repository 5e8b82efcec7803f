// The instruction wrappers for sm_80 and later. Include isa/isa.h, not this file.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/arithmetic.h"
#include "core/floats.h"

// Defines the entry point `name` for a kernel class.
#define WF_DEFINE_KERNEL(name, ...)                                       \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__::kMaxThreads,  \
                                               __VA_ARGS__::kMinResident) \
      name(const __grid_constant__ __VA_ARGS__::Params params) {          \
    __VA_ARGS__::run(params);                                             \
  }

namespace wavefit::isa {

// The instance of a kernel for the target that is being compiled.
template <template <Target> class Kernel>
using ForTarget = Kernel<kAmpere>;

// A kernel's parameters, read anew from here on, so that no register holds them in between.
template <class Params>
WF_DEVICE const Params& reread(const Params& params) {
  return params;
}

// The same value, hidden from the optimizer, so nothing derived from it is hoisted into a register.
// On AMD it also takes a vector register, of which there are more.
template <class T>
WF_DEVICE T opaque(T value) {
  if constexpr (sizeof(T) == 4) asm volatile("" : "+r"(value));
  return value;
}

template <class T>
WF_DEVICE const T* opaque_address(const T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// The same, for a value that a whole wave shares.
WF_DEVICE int opaque_uniform(int value) { return value; }

// Position in the launch.

WF_DEVICE int thread_x() { return static_cast<int>(threadIdx.x); }
WF_DEVICE int thread_y() { return static_cast<int>(threadIdx.y); }
WF_DEVICE int thread_z() { return static_cast<int>(threadIdx.z); }
WF_DEVICE int thread_index() {
  return static_cast<int>((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x);
}
WF_DEVICE int thread_count() { return static_cast<int>(blockDim.x * blockDim.y * blockDim.z); }
WF_DEVICE int workgroup_x() { return static_cast<int>(blockIdx.x); }
WF_DEVICE int workgroup_y() { return static_cast<int>(blockIdx.y); }
WF_DEVICE int grid_x() { return static_cast<int>(gridDim.x); }
WF_DEVICE int grid_y() { return static_cast<int>(gridDim.y); }

// Ordering.

WF_DEVICE void barrier() { __syncthreads(); }

// A barrier among `threads` threads, in whole warps, that give the same `team` (0 to 14).
WF_DEVICE void team_barrier(int team, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "r"(threads) : "memory");
}

WF_DEVICE void warp_barrier() { __syncwarp(); }

// A scheduling barrier, where the compiler has one.
WF_DEVICE void keep_order() {}

// The PDL wait. Every kernel calls it before it touches global memory.
WF_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

WF_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Global memory. Loads avoid the read-only path, which the compiler may move above the PDL wait.

// Sixteen zero bytes, for a load that must not branch but has nothing to read.
WF_DEVICE const void* zeros() {
  static const Words<4> kZeros = {};
  return &kZeros;
}

template <class T>
WF_DEVICE T load(const void* address) {
  __builtin_assume(__isGlobal(address));
  return *static_cast<const T*>(address);
}

template <class T>
WF_DEVICE void store(void* address, const T& value) {
  __builtin_assume(__isGlobal(address));
  *static_cast<T*>(address) = value;
}

// Sixteen bytes that are not read again, and so stay out of L1; or zeros unless `inside`.
#define WF_LOAD_ONCE(hint)                                                         \
  Words<4> words = {};                                                             \
  asm volatile(                                                                    \
      "{ .reg .pred inside; setp.ne.s32 inside, %5, 0;"                            \
      "@inside ld.global.L1::no_allocate" hint ".v4.b32 {%0, %1, %2, %3}, [%4]; }" \
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])             \
      : "l"(address), "r"(static_cast<int>(inside)));                              \
  return words
WF_DEVICE Words<4> load_once(bool inside, const void* address) { WF_LOAD_ONCE(""); }

// The same, and has L2 fetch the vectors around it too.
WF_DEVICE Words<4> load_once_reading_ahead(bool inside, const void* address) {
  WF_LOAD_ONCE(".L2::256B");
}
#undef WF_LOAD_ONCE

// For a whole wave that reads one address, which no running kernel writes.
template <class T>
WF_DEVICE T load_uniform(const void* address) {
  return load<T>(address);
}

WF_DEVICE void atomic_max(uint32_t* address, uint32_t value) { atomicMax(address, value); }

// Prefetches the cache line of `address` into L2. Allowed before the PDL wait.
WF_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Shared memory.

WF_DEVICE int shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  auto address = static_cast<int>(__cvta_generic_to_shared(shared_memory));
  asm volatile("" : "+r"(address));  // or it is recomputed, slowly, at every use
  return address;
}

template <class T>
WF_DEVICE T load_shared(int address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(static_cast<uint32_t>(address)));
}

template <class T>
WF_DEVICE void store_shared(int address, const T& value) {
  *static_cast<T*>(__cvta_shared_to_generic(static_cast<uint32_t>(address))) = value;
}

// Starts a copy of 16 aligned bytes into shared memory.
WF_DEVICE void copy_async(int address, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

// The same, but it writes zeros and reads nothing unless `inside`.
WF_DEVICE void copy_async_if(bool inside, int address, const void* source) {
  asm volatile(
      "{ .reg .pred outside; setp.eq.s32 outside, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(address),
      "l"(source), "r"(static_cast<int>(inside))
      : "memory");
}

// Copies that do nothing unless `wanted`, with no branch. The second has L2 fetch the vectors
// around it too. The third is for what other warps will soon copy, and writes zeros unless
// `inside`.
#define WF_COPY_WHEN(instruction, outside)                                                   \
  asm volatile(                                                                              \
      "{ .reg .pred wanted, outside; setp.ne.s32 wanted, %2, 0; setp.eq.s32 outside, %3, 0;" \
      "@wanted " instruction " [%0], [%1], 16" outside "; }" ::"r"(address),                 \
      "l"(source), "r"(static_cast<int>(wanted)), "r"(static_cast<int>(inside))              \
      : "memory")
WF_DEVICE void copy_when(bool wanted, int address, const void* source) {
  constexpr bool inside = true;
  WF_COPY_WHEN("cp.async.cg.shared.global", "");
}
WF_DEVICE void copy_reading_ahead_when(bool wanted, int address, const void* source) {
  constexpr bool inside = true;
  WF_COPY_WHEN("cp.async.cg.shared.global.L2::256B", "");
}
WF_DEVICE void copy_through_l1_when(bool wanted, bool inside, int address, const void* source) {
  WF_COPY_WHEN("cp.async.ca.shared.global", ", outside");
}
#undef WF_COPY_WHEN

WF_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
WF_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Lanes 8i to 8i + 7 each name a 16-byte row of matrix i. Lane l gets word l % 4 of row l / 4.
WF_DEVICE Words<4> load_matrices(int address) {
  Words<4> result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result[0]), "=r"(result[1]), "=r"(result[2]), "=r"(result[3])
               : "r"(address)
               : "memory");
  return result;
}

// The same, with each matrix transposed.
WF_DEVICE Words<4> load_matrices_transposed(int address) {
  Words<4> result;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(result[0]), "=r"(result[1]), "=r"(result[2]), "=r"(result[3])
               : "r"(address)
               : "memory");
  return result;
}

// Exchanges within a warp, all of whose lanes take part.

// Tells the compiler that all lanes hold the same value, so branches on it do not diverge.
WF_DEVICE int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// The same for a whole wave, whatever its size.
WF_DEVICE int wave_uniform(int value) { return uniform(value); }

template <class T>
WF_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <class T>
WF_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

// Arithmetic.

// sum + the dot product of the four unsigned bytes of a and b.
WF_DEVICE uint32_t dot4(uint32_t a, uint32_t b, uint32_t sum) { return __dp4a(a, b, sum); }

// Each hexadecimal digit of `selector` picks a byte of the result: 0 to 3 of a, 4 to 7 of b.
WF_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  return __byte_perm(a, b, selector);
}

// The 32 bits that start `bits` (under 32) into `low`, where `high` follows it.
WF_DEVICE uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t bits) {
  return __funnelshift_r(low, high, bits);
}

WF_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }

// A product that is never fused with a later addition.
WF_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// These three may be wrong in the last two bits, and take subnormal numbers for zero.
#define WF_APPROXIMATE(name, instruction)                     \
  WF_DEVICE float name(float value) {                         \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(value)); \
    return value;                                             \
  }
WF_APPROXIMATE(exp2, "ex2")
WF_APPROXIMATE(reciprocal, "rcp")
WF_APPROXIMATE(rsqrt, "rsqrt")
#undef WF_APPROXIMATE

// Clamps to [0, 1]; NaN gives 0.
WF_DEVICE float saturate(float value) { return __saturatef(value); }

WF_DEVICE float to_float(Fp32 value) { return value; }
WF_DEVICE float to_float(Bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
WF_DEVICE float to_float(Fp16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Rounds two floats to a 16-bit type, nearest even, and packs them.
template <class T>
WF_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Arithmetic on pairs of 16-bit values, which keeps subnormal numbers. Before sm_90, bf16 has only
// the first.
template <class T>
WF_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

#define WF_PAIRS(name, instruction, bf16_before_sm_90)                           \
  template <class T>                                                             \
  WF_DEVICE uint32_t name(uint32_t a, uint32_t b) {                              \
    uint32_t result;                                                             \
    if constexpr (std::is_same_v<T, Fp16>) {                                     \
      asm(instruction ".rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));  \
    } else if constexpr (kHasBf16Arithmetic) {                                   \
      asm(instruction ".rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    } else {                                                                     \
      result = bf16_before_sm_90;                                                \
    }                                                                            \
    return result;                                                               \
  }
#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasBf16Arithmetic = true;
#else
inline constexpr bool kHasBf16Arithmetic = false;
#endif
WF_PAIRS(multiply_pairs, "mul", fma_pairs<T>(a, b, 0x80008000U))
WF_PAIRS(subtract_pairs, "sub", fma_pairs<T>(b, 0xBF80BF80U, a))
#undef WF_PAIRS

// Half 0 or 1 of a pair, twice. As an operand of the above it costs nothing.
WF_DEVICE uint32_t repeat_half(uint32_t pair, int half) {
  uint32_t result;
  if (half == 0) {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(result) : "r"(pair));
  } else {
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(result) : "r"(pair));
  }
  return result;
}

// (word & mask) ^ bits, which the compiler would make two instructions of.
WF_DEVICE uint32_t and_xor(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// dot2 adds to `sum` the products of two pairs of 16-bit values. Only if has_dot2().
WF_DEVICE constexpr bool has_dot2() { return false; }

template <class T>
WF_DEVICE float dot2(uint32_t /*a*/, uint32_t /*b*/, float sum) {
  return sum;
}

#if __CUDA_ARCH__ >= 890
inline constexpr bool kConvertsToFp8 = true;
#else
inline constexpr bool kConvertsToFp8 = false;
#endif

// Two bytes of e4m3fn or else e5m2, by the rule of round_to_fp8. Only if kConvertsToFp8.
template <bool E4m3>
WF_DEVICE uint32_t round_pair_to_fp8(float low, float high) {
  uint16_t pair;
  if constexpr (E4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Four e4m3fn elements as fp16. Only if kConvertsToFp8.
WF_DEVICE Words<2> e4m3_to_fp16(uint32_t bytes) {
  Words<2> pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(bytes));
  return pairs;
}

// acc[16, 8] += a[16, 16] x b[16, 8], in the fragment layout of mma.sync.m16n8k16.
template <class T>
WF_DEVICE void mma_16x8x16(Vector<float, 4>& acc, const Words<4>& a, uint32_t b0, uint32_t b1) {
#define WF_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Bf16>) {
    WF_MMA("bf16");
  } else {
    WF_MMA("f16");
  }
#undef WF_MMA
}

// The same for int8, with four elements in each register and so twice the K.
WF_DEVICE void mma_16x8x32(Vector<int32_t, 4>& acc, const Words<4>& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// What only AMD has is declared, so that a discarded branch may name it. amd.h says what each does.

__device__ Words<2> load_shared_transposed(int address);
template <class T>
__device__ T load_shared_alone(int address);
template <int Bytes>
__device__ void copy_wave_async(int wave_address, const void* source);
template <int Bytes>
__device__ void copy_wave_async_if(bool inside, int wave_address, const void* source);
template <int Pending>
__device__ void wait_for_wave_copies();
template <MatrixInstruction I>
__device__ void multiply_matrices(MatrixAccumulators<I>& sums, const Words<I.words()>& a,
                                  const Words<I.words()>& b);

}  // namespace wavefit::isa

#include "isa/checked_access.h"
