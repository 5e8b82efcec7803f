// The instruction wrappers for CDNA3, CDNA4, RDNA3 and RDNA4. They need only clang, not ROCm.
// Include isa/isa.h, not this file. nvidia.h says what each wrapper does.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/arithmetic.h"
#include "core/floats.h"

#define WF_DEFINE_KERNEL(name, ...)                                                          \
  extern "C"                                                                                 \
      __attribute__((global, amdgpu_flat_work_group_size(1, __VA_ARGS__::kMaxThreads))) void \
      name(const __VA_ARGS__::Params params) {                                               \
    __VA_ARGS__::run(params);                                                                \
  }

namespace wavefit::isa {
namespace detail {

#if defined(__gfx942__)
inline constexpr Target kTarget = kCdna3;
#elif defined(__gfx950__)
inline constexpr Target kTarget = kCdna4;
#elif defined(__gfx1100__) || defined(__gfx11_generic__)
inline constexpr Target kTarget = kRdna3;
#elif defined(__gfx1201__) || defined(__gfx12_generic__)
inline constexpr Target kTarget = kRdna4;
#else
#error "wavefit has no traits for this AMD target: see docs/dev/extending.md"
#endif

// The compiler keeps its own vector types whole, where it would split an array's accesses.
template <class Element, int Bytes>
struct NativeOf {
  using Type __attribute__((ext_vector_type(Bytes / sizeof(Element)))) = Element;
};

template <class Element, int Bytes>
  requires(Bytes == sizeof(Element))
struct NativeOf<Element, Bytes> {
  using Type = Element;
};

template <class Element, int Bytes>
using Native = typename NativeOf<Element, Bytes>::Type;

template <class T>
using Bits = Native<std::conditional_t<sizeof(T) == 1, uint8_t,
                                       std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>,
                    sizeof(T)>;

template <class T>
using GlobalBits __attribute__((aligned(min(sizeof(T), 16)), may_alias)) = Bits<T>;

#define WF_GLOBAL __attribute__((address_space(1)))
#define WF_SHARED __attribute__((address_space(3)))

template <class T>
WF_DEVICE WF_SHARED T* shared_pointer(int address) {
  return reinterpret_cast<WF_SHARED T*>(static_cast<uintptr_t>(static_cast<uint32_t>(address)));
}

// The hidden arguments start with the grid's size in workgroups.
WF_DEVICE int grid_size(int axis) { return ((const int*)__builtin_amdgcn_implicitarg_ptr())[axis]; }

WF_DEVICE int wave_lane() {
  return static_cast<int>(__builtin_amdgcn_mbcnt_hi(~0U, __builtin_amdgcn_mbcnt_lo(~0U, 0)));
}

template <class T>
WF_DEVICE T read_lane(T value, int lane) {
  auto words = bit_cast<Words<sizeof(T) / 4>>(value);
  WF_UNROLL
  for (uint32_t& word : words.items) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
  return bit_cast<T>(words);
}

}  // namespace detail

template <template <Target> class Kernel>
using ForTarget = Kernel<detail::kTarget>;

template <class Params>
WF_DEVICE const Params& reread(const Params& /*params*/) {
  auto* address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Params*)address;
}

template <class T>
WF_DEVICE T opaque(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

template <int N>
WF_DEVICE Words<N> opaque_words(const Words<N>& words) {
  const auto whole = opaque(bit_cast<detail::Bits<Words<N>>>(words));
  return bit_cast<Words<N>>(whole);
}

WF_DEVICE int opaque_uniform(int value) {
  value = __builtin_amdgcn_readfirstlane(value);
  asm volatile("" : "+s"(value));
  return value;
}

// Position in the launch.

WF_DEVICE int thread_x() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
WF_DEVICE int thread_y() { return static_cast<int>(__builtin_amdgcn_workitem_id_y()); }
WF_DEVICE int thread_z() { return static_cast<int>(__builtin_amdgcn_workitem_id_z()); }
WF_DEVICE int thread_index() {
  const int row = thread_z() * __builtin_amdgcn_workgroup_size_y() + thread_y();
  return row * __builtin_amdgcn_workgroup_size_x() + thread_x();
}
WF_DEVICE int thread_count() {
  return __builtin_amdgcn_workgroup_size_x() * __builtin_amdgcn_workgroup_size_y() *
         __builtin_amdgcn_workgroup_size_z();
}
WF_DEVICE int workgroup_x() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
WF_DEVICE int workgroup_y() { return static_cast<int>(__builtin_amdgcn_workgroup_id_y()); }
WF_DEVICE int grid_x() { return detail::grid_size(0); }
WF_DEVICE int grid_y() { return detail::grid_size(1); }

// Ordering. The instruction alone would not wait for shared memory, and clang 22 drops the fence's
// wait from a loop that is entered with no access in flight.

WF_DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
#if defined(__GFX9__)
  __builtin_amdgcn_s_waitcnt(0xC07F);
#elif defined(__GFX11__)
  __builtin_amdgcn_s_waitcnt(0xFC07);
#else
  asm volatile("s_wait_dscnt 0" ::: "memory");
#endif
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

WF_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

WF_DEVICE void pdl_wait() {}
WF_DEVICE void pdl_launch_dependents() {}

// Global memory.

WF_DEVICE const void* zeros() {
  static constexpr Words<4> kZeros = {};
  return &kZeros;
}

template <class T>
WF_DEVICE T load(const void* address) {
  const detail::Bits<T> bits = *(const WF_GLOBAL detail::GlobalBits<T>*)address;
  return bit_cast<T>(bits);
}

template <class T>
WF_DEVICE void store(void* address, const T& value) {
  *(WF_GLOBAL detail::GlobalBits<T>*)address = bit_cast<detail::Bits<T>>(value);
}

template <class T>
WF_DEVICE T load_uniform(const void* address) {
  return *(const __attribute__((address_space(4))) T*)address;
}

WF_DEVICE void atomic_max(uint32_t* address, uint32_t value) {
  __scoped_atomic_fetch_max((WF_GLOBAL uint32_t*)address, value, __ATOMIC_RELAXED,
                            __MEMORY_SCOPE_DEVICE);
}

WF_DEVICE void prefetch_line(const void* /*address*/) {}

// Shared memory.

WF_DEVICE int shared_base() {
  extern __attribute__((shared, aligned(16))) char shared_memory[];
  return static_cast<int>(reinterpret_cast<uintptr_t>((WF_SHARED char*)shared_memory));
}

template <class T>
WF_DEVICE T load_shared(int address) {
  const detail::Bits<T> bits = *detail::shared_pointer<detail::GlobalBits<T>>(address);
  return bit_cast<T>(bits);
}

template <class T>
WF_DEVICE void store_shared(int address, const T& value) {
  *detail::shared_pointer<detail::GlobalBits<T>>(address) = bit_cast<detail::Bits<T>>(value);
}

// A read that is never merged with another into ds_read2, which sees half of gfx950's banks.
template <class T>
WF_DEVICE T load_shared_alone(int address) {
  const detail::Bits<T> bits = *detail::shared_pointer<volatile detail::GlobalBits<T>>(address);
  return bit_cast<T>(bits);
}

#if defined(__gfx950__)
// Each 16 lanes name four rows of 16 elements, four lanes to a row. Lane l gets column l % 16.
WF_DEVICE Words<2> load_shared_transposed(int address) {
  return bit_cast<Words<2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16(
      detail::shared_pointer<detail::Native<short, 8>>(address)));
}
#endif

// Starts a copy of each lane's `Bytes` to wave_address + lane * Bytes. gfx942 takes 4, gfx950
// also 16. The compiler would wait for all copies that it knew of, at each barrier and transposing
// read, so this is assembly. The copy may not directly follow the write to m0.
template <int Bytes>
WF_DEVICE void copy_wave_async(int wave_address, const void* source) {
  static_assert((Bytes == 4 || Bytes == 16) && Bytes <= detail::kTarget.async_copy_bytes);
  const int base = __builtin_amdgcn_readfirstlane(wave_address);
  if constexpr (Bytes == 16) {
    asm volatile("s_nop 0\nglobal_load_lds_dwordx4 %0, off" ::"v"(source), "{m0}"(base) : "memory");
  } else {
    asm volatile("s_nop 0\nglobal_load_lds_dword %0, off" ::"v"(source), "{m0}"(base) : "memory");
  }
}

// Lanes that are not `inside` copy zeros. They stay active, since waits count instructions.
template <int Bytes>
WF_DEVICE void copy_wave_async_if(bool inside, int wave_address, const void* source) {
  copy_wave_async<Bytes>(wave_address, inside ? source : zeros());
}

// Waits until at most `Pending` of this wave's copies are unfinished.
template <int Pending>
WF_DEVICE void wait_for_wave_copies() {
  asm volatile("s_waitcnt vmcnt(%0)" ::"n"(Pending) : "memory");
}

// Exchanges within a warp, which is half of a 64-lane wave.

WF_DEVICE int uniform(int value) {
  return detail::kTarget.wave_size == kWarpSize ? __builtin_amdgcn_readfirstlane(value) : value;
}

WF_DEVICE int wave_uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

template <class T>
WF_DEVICE T shuffle(T value, int lane) {
  return detail::read_lane(value, (detail::wave_lane() & kWarpSize) + lane);
}

template <class T>
WF_DEVICE T shuffle_xor(T value, int mask) {
  return detail::read_lane(value, detail::wave_lane() ^ mask);
}

// From any lane of the wave.
template <class T>
WF_DEVICE T wave_shuffle(T value, int lane) {
  return detail::read_lane(value, lane);
}

// Arithmetic.

// The bits of `ones` where `mask` is set, and else those of `zeros`. Given a constant mask, the
// compiler would make up to three instructions of it.
WF_DEVICE uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  asm("" : "+s"(mask));
  return zeros ^ ((ones ^ zeros) & mask);
}

WF_DEVICE uint32_t dot4(uint32_t a, uint32_t b, uint32_t sum) {
  return __builtin_amdgcn_udot4(a, b, sum, false);
}

WF_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  const uint32_t spread = (selector & 0xF) | (selector & 0xF0) << 4 | (selector & 0xF00) << 8 |
                          (selector & 0xF000) << 12;
  return __builtin_amdgcn_perm(b, a, spread);
}

WF_DEVICE uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t bits) {
  return __builtin_amdgcn_alignbit(high, low, bits);
}

WF_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
WF_DEVICE float rounded_product(float a, float b) { return a * b; }  // built with no contraction
WF_DEVICE float exp2(float value) { return __builtin_amdgcn_exp2f(value); }
WF_DEVICE float reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
WF_DEVICE float rsqrt(float value) { return __builtin_amdgcn_rsqf(value); }

WF_DEVICE float saturate(float value) {
  return __builtin_fminf(__builtin_fmaxf(value, 0.0F), 1.0F);
}

WF_DEVICE float to_float(Fp32 value) { return value; }
WF_DEVICE float to_float(Bf16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
WF_DEVICE float to_float(Fp16 value) { return bit_cast<_Float16>(value); }

template <class T>
WF_DEVICE uint32_t round_pair(float low, float high) {
  using Element = std::conditional_t<std::is_same_v<T, Bf16>, __bf16, _Float16>;
  // Otherwise a multiply and its rounding could fuse, and round once where the format rounds twice.
  asm("" : "+v"(low), "+v"(high));
  return bit_cast<uint32_t>(
      detail::Native<Element, 4>{static_cast<Element>(low), static_cast<Element>(high)});
}

template <class T>
  requires std::is_same_v<T, Fp16>
WF_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  using Pair = detail::Native<_Float16, 4>;
  return bit_cast<uint32_t>(bit_cast<Pair>(a) * bit_cast<Pair>(b));
}

// CDNA's dot2 flushes subnormal numbers, and gfx942 has none for bf16.
WF_DEVICE constexpr bool has_dot2() { return detail::kTarget.has_dot2; }

template <class T>
WF_DEVICE float dot2([[maybe_unused]] uint32_t a, [[maybe_unused]] uint32_t b, float sum) {
#if !defined(__GFX9__)
  if constexpr (std::is_same_v<T, Bf16>) {
    using Pair = detail::Native<short, 4>;
    sum = __builtin_amdgcn_fdot2_f32_bf16(bit_cast<Pair>(a), bit_cast<Pair>(b), sum, false);
  } else {
    using Pair = detail::Native<_Float16, 4>;
    sum = __builtin_amdgcn_fdot2(bit_cast<Pair>(a), bit_cast<Pair>(b), sum, false);
  }
#endif
  return sum;
}

inline constexpr bool kConvertsToFp8 = false;

template <bool E4m3>
WF_DEVICE uint32_t round_pair_to_fp8(float low, float high);

// acc += a x b, by the whole wave, in the layout of arch/matrix_fragments.h.
template <MatrixInstruction I>
WF_DEVICE void multiply_matrices(MatrixAccumulators<I>& acc, const Words<I.words()>& a,
                                 const Words<I.words()>& b) {
  auto c = bit_cast<detail::Native<MatrixAccumulator<I>, sizeof(acc)>>(acc);
#define WF_CASE(mnemonic, its_unit, its_type, m, k, builtin, Element)              \
  if constexpr (I == WF_MATRIX_INSTRUCTION(its_unit, its_type, m, k)) {            \
    const auto x = bit_cast<detail::Native<Element, sizeof(a)>>(a);                \
    const auto y = bit_cast<detail::Native<Element, sizeof(b)>>(b);                \
    if constexpr (I.unit == MatrixUnit::kMfma) {                                   \
      c = __builtin_amdgcn_##builtin(x, y, c, 0, 0, 0);                            \
    } else {                                                                       \
      c = [&](auto... operands) {                                                  \
        if constexpr (I.type == MatrixType::kInt8) {                               \
          return __builtin_amdgcn_##builtin(true, x, true, y, operands..., false); \
        } else {                                                                   \
          return __builtin_amdgcn_##builtin(x, y, operands...);                    \
        }                                                                          \
      }(c);                                                                        \
    }                                                                              \
  } else
#if defined(__GFX9__)
  WF_CDNA3_MATRIX_INSTRUCTIONS(WF_CASE)
#endif
#if defined(__gfx950__)
  WF_CDNA4_MATRIX_INSTRUCTIONS(WF_CASE)
  if constexpr (I.k == 128) {
    using Operand = detail::Native<int, sizeof(a)>;
    constexpr int kFormatOfA = type_of_a(I.type) == MatrixType::kBf8 ? 1 : 0;
    constexpr int kFormatOfB = type_of_b(I.type) == MatrixType::kBf8 ? 1 : 0;
    // Scales that are a constant 0 select the instruction that has none.
    c = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(bit_cast<Operand>(a), bit_cast<Operand>(b),
                                                         c, kFormatOfA, kFormatOfB, 0, 0, 0, 0);
  } else
#elif defined(__GFX11__)
  WF_RDNA3_MATRIX_INSTRUCTIONS(WF_CASE)
#elif defined(__GFX12__)
  WF_RDNA4_MATRIX_INSTRUCTIONS(WF_CASE)
#endif
  {
    static_assert(I.m == 0, "this target lacks the instruction");
  }
#undef WF_CASE
  acc = bit_cast<MatrixAccumulators<I>>(c);
}

// What only other targets have is declared, so that a discarded branch may name it.

#if !defined(__gfx950__)
__attribute__((device)) Words<2> load_shared_transposed(int address);
#endif
__attribute__((device)) Words<4> load_matrices(int address);
__attribute__((device)) Words<4> load_matrices_transposed(int address);
__attribute__((device)) void copy_async(int address, const void* source);
__attribute__((device)) void copy_async_if(bool inside, int address, const void* source);
__attribute__((device)) void commit_copies();
template <int Pending>
__attribute__((device)) void wait_for_copies();
template <class T>
__attribute__((device)) void mma_16x8x16(Vector<float, 4>& acc, const Words<4>& a, uint32_t b0,
                                         uint32_t b1);
__attribute__((device)) void mma_16x8x32(Vector<int32_t, 4>& acc, const Words<4>& a, uint32_t b0,
                                         uint32_t b1);

}  // namespace wavefit::isa

#include "isa/checked_access.h"
