// The inner loops in Highway, which compiles this file once for each instruction set. Only its
// headers are used, so that a wheel needs no libhwy where it is installed.
#include <string_view>

#include "backends/cpu/inner_loops.h"

#define HWY_IS_DEBUG_BUILD 0
#define HWY_COMPILE_ALL_ATTAINABLE
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_TARGET_INCLUDE "backends/cpu/simd_loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace wavefit::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128 && !HWY_HAVE_SCALABLE
namespace hn = hwy::HWY_NAMESPACE;

// Looks each nibble up in the four byte planes, then interleaves those into floats. Interleaving
// works within 128-bit blocks, so the nibbles are first put where that brings them into order.
void decode(const BytePlanes& planes, const uint8_t* packed, const float* scales, int chunks,
            float* out) {
  const hn::CappedTag<uint8_t, kChunkElements> bytes;
  const hn::Repartition<uint16_t, decltype(bytes)> halves;
  const hn::Repartition<float, decltype(bytes)> floats;
  constexpr int kBytes = hn::MaxLanes(bytes);
  constexpr int kFloats = kBytes / 4;

  alignas(32) static constexpr auto kSources = [] {
    struct {
      uint8_t bytes[kChunkElements];
    } sources{};
    for (int i = 0; i < kChunkElements; ++i) {
      const int lane = i % kBytes;
      sources.bytes[i] = (i - lane + lane % 16 / 4 * kFloats + lane / 16 * 4 + lane % 4) / 2;
    }
    return sources;
  }();
  const auto plane0 = hn::LoadDup128(bytes, planes.bytes[0]);
  const auto plane1 = hn::LoadDup128(bytes, planes.bytes[1]);
  const auto plane2 = hn::LoadDup128(bytes, planes.bytes[2]);
  const auto plane3 = hn::LoadDup128(bytes, planes.bytes[3]);

  for (int chunk = 0; chunk < chunks; ++chunk, packed += kChunkBytes) {
    alignas(16) uint8_t aligned[kChunkBytes];
    __builtin_memcpy(aligned, packed, kChunkBytes);
    const auto whole = hn::LoadDup128(bytes, aligned);
    const auto scale = hn::Set(floats, scales[chunk]);
    for (int first = 0; first < kChunkElements; first += kBytes) {
      // Each half holds one packed byte twice, so a shift leaves the two nibbles in order.
      const auto doubled =
          hn::BitCast(halves, hn::TableLookupBytes(whole, hn::Load(bytes, kSources.bytes + first)));
      const auto nibbles = hn::BitCast(
          bytes, hn::Or(hn::ShiftRight<12>(doubled), hn::And(doubled, hn::Set(halves, 0x0F00))));
      const auto byte0 = hn::TableLookupBytes(plane0, nibbles);
      const auto byte1 = hn::TableLookupBytes(plane1, nibbles);
      const auto byte2 = hn::TableLookupBytes(plane2, nibbles);
      const auto byte3 = hn::TableLookupBytes(plane3, nibbles);
      const auto store = [&](auto low, auto high) HWY_ATTR {
        const auto low_halves = hn::BitCast(halves, low);
        const auto high_halves = hn::BitCast(halves, high);
        hn::StoreU(
            hn::Mul(hn::BitCast(floats, hn::InterleaveLower(halves, low_halves, high_halves)),
                    scale),
            floats, out);
        hn::StoreU(
            hn::Mul(hn::BitCast(floats, hn::InterleaveUpper(halves, low_halves, high_halves)),
                    scale),
            floats, out + kFloats);
        out += 2 * size_t{kFloats};
      };
      store(hn::InterleaveLower(bytes, byte0, byte1), hn::InterleaveLower(bytes, byte2, byte3));
      store(hn::InterleaveUpper(bytes, byte0, byte1), hn::InterleaveUpper(bytes, byte2, byte3));
    }
  }
}

void widen(const void* elements, FloatType type, int count, float* out) {
  const hn::CappedTag<float, kDotMultiple> floats;
  const auto widen_all = [&]<class Half>(const Half* halves) HWY_ATTR {
    const hn::Rebind<Half, decltype(floats)> narrow;
    for (size_t i = 0; i < static_cast<size_t>(count); i += hn::Lanes(floats))
      hn::StoreU(hn::PromoteTo(floats, hn::LoadU(narrow, halves + i)), floats, out + i);
  };
  if (type == FloatType::kBf16) {
    widen_all(static_cast<const hwy::bfloat16_t*>(elements));
  } else {
    widen_all(static_cast<const hwy::float16_t*>(elements));
  }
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

template <int Tokens>
void dot_tokens(const DotOperands& operands, ptrdiff_t first_token) {
  const hn::CappedTag<float, kDotMultiple> floats;
  hn::Vec<decltype(floats)> acc[Tokens][kDotRows];
  for (auto& token : acc) {
    for (auto& sum : token) sum = hn::Zero(floats);
  }
  const float* activations = operands.activations + first_token * operands.activation_pitch;
  const ptrdiff_t pitch = operands.activation_pitch;
  for (size_t k = 0; k < static_cast<size_t>(operands.length); k += hn::Lanes(floats)) {
    for (int row = 0; row < kDotRows; ++row) {
      const auto weights = hn::LoadU(floats, operands.weights[row] + k);
      for (int t = 0; t < Tokens; ++t) {
        acc[t][row] =
            hn::MulAdd(weights, hn::LoadU(floats, activations + t * pitch + k), acc[t][row]);
      }
    }
  }
  for (int t = 0; t < Tokens; ++t) {
    for (int row = 0; row < kDotRows; ++row) {
      operands.acc[(first_token + t) * operands.acc_pitch + row] +=
          hn::GetLane(hn::SumOfLanes(floats, acc[t][row]));
    }
  }
}

// Three tokens by four rows is as many accumulators as AVX2 has registers for.
void dot(const DotOperands& operands) {
  int token = 0;
  for (; token + 3 <= operands.tokens; token += 3) dot_tokens<3>(operands, token);
  if (operands.tokens - token == 2) dot_tokens<2>(operands, token);
  if (operands.tokens - token == 1) dot_tokens<1>(operands, token);
}

// Doubling the bits drops the sign, and taking one away sends zero to the top.
bool has_tiny(const float* values, int count) {
  const hn::CappedTag<float, kDotMultiple> floats;
  const hn::RebindToUnsigned<decltype(floats)> words;
  const auto all_ones = hn::Set(words, UINT32_MAX);
  auto least = all_ones;
  for (size_t i = 0; i < static_cast<size_t>(count); i += hn::Lanes(floats)) {
    const auto bits = hn::BitCast(words, hn::LoadU(floats, values + i));
    least = hn::Min(least, hn::Add(hn::Add(bits, bits), all_ones));
  }
  return hn::GetLane(hn::MinOfLanes(words, least)) < 2 * bit_cast<uint32_t>(kTiny) - 1;
}

#endif

}  // namespace wavefit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wavefit::cpu {

const InnerLoops* simd_loops(const char* most) {
  const std::string_view limit = most;
  if (limit == "none") return nullptr;
#if HWY_ARCH_X86 && (HWY_TARGETS & HWY_AVX2) && (HWY_TARGETS & HWY_AVX3)
  static constexpr InnerLoops kAvx512 = {"AVX-512",          N_AVX3::decode, N_AVX3::widen,
                                         N_AVX3::interleave, N_AVX3::dot,    N_AVX3::has_tiny};
  static constexpr InnerLoops kAvx2 = {
      "AVX2", N_AVX2::decode, N_AVX2::widen, N_AVX2::interleave, N_AVX2::dot, N_AVX2::has_tiny};
  if (limit != "avx2" && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    return &kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    return &kAvx2;
  }
#elif HWY_ARCH_ARM_A64 && !HWY_HAVE_SCALABLE
  static constexpr InnerLoops kNeon = {"NEON",
                                       HWY_STATIC_DISPATCH(decode),
                                       HWY_STATIC_DISPATCH(widen),
                                       HWY_STATIC_DISPATCH(interleave),
                                       HWY_STATIC_DISPATCH(dot),
                                       HWY_STATIC_DISPATCH(has_tiny)};
  return &kNeon;
#endif
  return nullptr;
}

}  // namespace wavefit::cpu
#endif
