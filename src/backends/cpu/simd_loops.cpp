// The inner loops in Highway, which compiles this file once for each instruction set. Only its
// headers are used, so that a wheel needs no libhwy where it is installed.
#include <algorithm>
#include <cstring>
#include <string_view>

#include "backends/cpu/convert.h"
#include "backends/cpu/inner_loops.h"

#define HWY_IS_DEBUG_BUILD 0
#define HWY_COMPILE_ALL_ATTAINABLE
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_TARGET_INCLUDE "backends/cpu/simd_loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128 && !HWY_HAVE_SCALABLE

// These have no include guards, since each instruction set needs them again. Each uses those above.
// clang-format off
#include "backends/cpu/simd_vectors.h"
#include "backends/cpu/simd_decoders.h"
#include "backends/cpu/simd_tiles.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace wavefit::cpu::HWY_NAMESPACE {

void widen(const void* elements, FloatType type, int count, float* out) {
  const FloatTag floats;
  const auto widen_all = [&]<class Half>(const Half* halves) HWY_ATTR {
    const hn::Rebind<Half, FloatTag> stored;
    for (size_t i = 0; i < static_cast<size_t>(count); i += hn::Lanes(floats))
      hn::StoreU(hn::PromoteTo(floats, hn::LoadU(stored, halves + i)), floats, out + i);
  };
  if (type == FloatType::kBf16) {
    widen_all(static_cast<const hwy::bfloat16_t*>(elements));
  } else {
    widen_all(static_cast<const hwy::float16_t*>(elements));
  }
}

void narrow(const float* values, FloatType type, int count, void* out) {
  const int whole = type == FloatType::kFp32 ? 0 : count / kLanes * kLanes;
  const Words nan = hn::Set(kWords, 0x7FFFFFFF);
  for (int i = 0; i < whole; i += kLanes) {
    const Floats value = load(values + i);
    const auto is_nan = hn::RebindMask(kWords, hn::IsNaN(value));
    const Words bits = hn::BitCast(kWords, value);
    if (type == FloatType::kFp16) {
      const hn::Rebind<hwy::float16_t, FloatTag> halves;
      hn::StoreU(hn::DemoteTo(halves, as_floats(hn::Or(bits, hn::IfThenElseZero(is_nan, nan)))),
                 halves, static_cast<hwy::float16_t*>(out) + i);
    } else {
      const hn::Rebind<uint16_t, FloatTag> halves;
      const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
      const Words rounded = hn::Add(hn::Add(bits, hn::Set(kWords, 0x7FFF)), odd);
      const Words high = hn::ShiftRight<16>(hn::IfThenElse(is_nan, nan, rounded));
      hn::StoreU(hn::DemoteTo(halves, hn::BitCast(kInts, high)), halves,
                 static_cast<uint16_t*>(out) + i);
    }
  }
  with_type(type, [&]<class T>(T) {
    std::transform(values + whole, values + count, static_cast<T*>(out) + whole, round_to<T>);
  });
}

void interleave(const float* const* runs, int length, float* out, int pitch) {
  const hn::Full128<float> four;
  const ptrdiff_t step = pitch;
  int i = 0;
  for (; i + 4 <= length; i += 4, out += 4 * step) {
    const auto run = [&](int index) HWY_ATTR { return hn::LoadU(four, runs[index] + i); };
    const auto low_even = hn::InterleaveLower(four, run(0), run(2));
    const auto low_odd = hn::InterleaveLower(four, run(1), run(3));
    const auto high_even = hn::InterleaveUpper(four, run(0), run(2));
    const auto high_odd = hn::InterleaveUpper(four, run(1), run(3));
    hn::StoreU(hn::InterleaveLower(four, low_even, low_odd), four, out);
    hn::StoreU(hn::InterleaveUpper(four, low_even, low_odd), four, out + step);
    hn::StoreU(hn::InterleaveLower(four, high_even, high_odd), four, out + 2 * step);
    hn::StoreU(hn::InterleaveUpper(four, high_even, high_odd), four, out + 3 * step);
  }
  for (; i < length; ++i, out += step) {
    for (int index = 0; index < kInterleavedRuns; ++index) out[index] = runs[index][i];
  }
}

void dot(const DotOperands& operands) {
  dot_rows<kDotRows>(operands.weights, operands.length,
                     {operands.activations, operands.activation_pitch, operands.tokens,
                      operands.acc, operands.acc_pitch});
}

// Doubling the bits drops the sign, and taking one away sends zero to the top.
bool has_tiny(const float* values, int count) {
  const FloatTag floats;
  const hn::RebindToUnsigned<decltype(floats)> words;
  const auto all_ones = hn::Set(words, UINT32_MAX);
  auto least = all_ones;
  for (size_t i = 0; i < static_cast<size_t>(count); i += hn::Lanes(floats)) {
    const auto bits = hn::BitCast(words, hn::LoadU(floats, values + i));
    least = hn::Min(least, hn::Add(hn::Add(bits, bits), all_ones));
  }
  return hn::GetLane(hn::MinOfLanes(words, least)) < 2 * bit_cast<uint32_t>(kTiny) - 1;
}

constexpr InnerLoops kLoops = {HWY_ARCH_ARM   ? "NEON"
                               : kLanes == 16 ? "AVX-512"
                                              : "AVX2",
                               {dequantize, multiply_rows, multiply_columns, split, join},
                               widen,
                               narrow,
                               interleave,
                               dot,
                               has_tiny};

}  // namespace wavefit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#if HWY_ONCE
namespace wavefit::cpu {

const InnerLoops* simd_loops(const char* most) {
  const std::string_view limit = most;
  if (limit == "none") return nullptr;
#if HWY_ARCH_X86 && (HWY_TARGETS & HWY_AVX2) && (HWY_TARGETS & HWY_AVX3)
  if (limit != "avx2" && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    return &N_AVX3::kLoops;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return &N_AVX2::kLoops;
  }
#elif HWY_ARCH_ARM_A64 && !HWY_HAVE_SCALABLE
  return &HWY_STATIC_DISPATCH(kLoops);
#endif
  return nullptr;
}

}  // namespace wavefit::cpu
#endif
