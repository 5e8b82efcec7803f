// The one list of compiled kernels. Each file in kernels/modules/ compiles one part of it, and the
// host numbers the whole. X takes a kernel's name and its class.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

#include "core/floats.h"
#include "kernels/gemm/portable/instances.h"
#include "kernels/gemm/scaled/instances.h"

// clang-format off
#define WF_FOR_16_BIT(X, name, kernel, ...)                      \
  X(name##_bf16, kernel<Bf16 __VA_OPT__(,) __VA_ARGS__>)         \
  X(name##_fp16, kernel<Fp16 __VA_OPT__(,) __VA_ARGS__>)
#define WF_FOR_FLOATS(X, name, kernel, ...)                      \
  WF_FOR_16_BIT(X, name, kernel, __VA_ARGS__)                    \
  X(name##_fp32, kernel<Fp32 __VA_OPT__(,) __VA_ARGS__>)

#define WF_GEMM4_WGMMA_KERNELS(X)                                              \
  WF_FOR_16_BIT(X, gemm4_wgmma_m8, Gemm4Wgmma, 8)                              \
  WF_FOR_16_BIT(X, gemm4_wgmma_m16, Gemm4Wgmma, 16)                            \
  WF_FOR_16_BIT(X, gemm4_wgmma_m32, Gemm4Wgmma, 32)                            \
  WF_FOR_16_BIT(X, gemm4_wgmma_m64, Gemm4Wgmma, 64)

#define WF_GEMM4_PHASED_KERNELS(X)                                             \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m8, Gemm4Wgmma, 8, true)                 \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m16, Gemm4Wgmma, 16, true)               \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m32, Gemm4Wgmma, 32, true)               \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m48, Gemm4Wgmma, 48, true)               \
  WF_FOR_16_BIT(X, gemm4_wgmma_phased_m64, Gemm4Wgmma, 64, true)               \
  WF_FOR_16_BIT(X, gemm4_join_phases, Gemm4JoinPhases)                         \
  X(gemm4_shift_tokens, Gemm4ShiftTokens)

#define WF_GEMM4_MMA_KERNELS(X)                                                \
  WF_FOR_16_BIT(X, gemm4_mma_m8, Gemm4Mma, aligned_mma_tile(8))                \
  WF_FOR_16_BIT(X, gemm4_mma_m16, Gemm4Mma, aligned_mma_tile(16))              \
  WF_FOR_16_BIT(X, gemm4_mma_m32, Gemm4Mma, aligned_mma_tile(32))              \
  WF_FOR_16_BIT(X, gemm4_mma_ragged_m8, Gemm4Mma, ragged_mma_tile(8))          \
  WF_FOR_16_BIT(X, gemm4_mma_ragged_m32, Gemm4Mma, ragged_mma_tile(32))        \
  WF_FOR_16_BIT(X, gemm4_join_splits, Gemm4JoinSplits)

#define WF_GEMM4_SIMT_KERNELS(X)                                               \
  WF_FOR_FLOATS(X, gemm4_simt_m1_n1, Gemm4Simt, SimtTile{1, 1})                \
  WF_FOR_FLOATS(X, gemm4_simt_m4_n1, Gemm4Simt, SimtTile{1, 4})                \
  WF_FOR_FLOATS(X, gemm4_untransposed, Gemm4Untransposed)

// Not for AMD, which keeps to four rows in a workgroup.
#define WF_GEMM4_SIMT_TALL_KERNELS(X)                                          \
  X(gemm4_simt_m1_n4_fp32, Gemm4Simt<Fp32, SimtTile{4, 1}>)                    \
  X(gemm4_simt_m1_n8_fp32, Gemm4Simt<Fp32, SimtTile{8, 1}>)                    \
  X(gemm4_simt_m4_n4_fp32, Gemm4Simt<Fp32, SimtTile{4, 4}>)

#define WF_QUANTIZE_KERNELS(X)                                                 \
  WF_FOR_FLOATS(X, quantize4, Quantize4)                                       \
  X(quantize4_nest_scales, NestScales)                                         \
  WF_FOR_FLOATS(X, dequantize4, Dequantize4)                                   \
  WF_FOR_FLOATS(X, quantize8, Quantize8)

#define WF_PACKED_KERNELS(X, name, ragged)                                     \
  X(name##_b4, PackedTranspose<packed_tile(4, ragged)>)                        \
  X(name##_b8, PackedTranspose<packed_tile(8, ragged)>)                        \
  X(name##_b16, PackedTranspose<packed_tile(16, ragged)>)                      \
  X(name##_b32, PackedTranspose<packed_tile(32, ragged)>)                      \
  X(name##_b64, PackedTranspose<packed_tile(64, ragged)>)

#define WF_TRANSPOSE_KERNELS(X)                                                \
  WF_PACKED_KERNELS(X, transpose_packed, false)                                \
  WF_PACKED_KERNELS(X, transpose_packed_ragged, true)                          \
  X(transpose_gather_b4, GatherTranspose<4>)                                   \
  X(transpose_gather_b8, GatherTranspose<8>)                                   \
  X(transpose_gather_b16, GatherTranspose<16>)                                 \
  X(transpose_gather_b32, GatherTranspose<32>)                                 \
  X(transpose_gather_b64, GatherTranspose<64>)                                 \
  X(transpose_gather_b128, GatherTranspose<128>)

#define WF_CAST_KERNELS(X)                                                     \
  WF_FOR_FLOATS(X, cast_transpose, CastTranspose, false)                       \
  WF_FOR_FLOATS(X, cast_transpose_ragged, CastTranspose, true)                 \
  X(cast_transpose_clear, ClearWord)

// The letters name the left and the right operand's contiguous axis: depth or lines.
#define WF_HOPPER_WIDTHS(X, name, letters, ...)                                \
  WF_FOR_16_BIT(X, name##_wide_##letters, HopperGemm, 256, __VA_ARGS__)        \
  WF_FOR_16_BIT(X, name##_narrow_##letters, HopperGemm, 64, __VA_ARGS__)
#define WF_HOPPER_LEFTS(X, name, right, source, right_by_lines)                \
  WF_HOPPER_WIDTHS(X, name, d##right, source, false, right_by_lines)           \
  WF_HOPPER_WIDTHS(X, name, l##right, source, true, right_by_lines)

#define WF_HOPPER_GEMM_KERNELS(X)                                              \
  WF_HOPPER_LEFTS(X, gemm_hopper, d, BoxedLeft, false)                         \
  WF_HOPPER_LEFTS(X, gemm_hopper, l, BoxedLeft, true)

#define WF_HOPPER_REALIGNED_KERNELS(X)                                         \
  WF_HOPPER_LEFTS(X, gemm_hopper_realigned, d, RealignedLeft, false)           \
  WF_HOPPER_LEFTS(X, gemm_hopper_realigned, l, RealignedLeft, true)

#define WF_HOPPER_4BIT_KERNELS(X) WF_HOPPER_LEFTS(X, gemm_hopper_4bit, d, FourBitLeft, false)
#define WF_HOPPER_SHIFTED_KERNELS(X) WF_HOPPER_LEFTS(X, gemm_hopper_shifted, d, ShiftedLeft, false)

// Named by the left and the right operand's type.
#define WF_HOPPER_BYTES(X, name, width, left, right, promotes)                 \
  X(name, HopperGemm<EightBit<ElementType::left, ElementType::right, promotes>, width, ScaledLeft, false, false>)
#define WF_HOPPER_BYTE_TYPES(X, name, width, promotes)                         \
  WF_HOPPER_BYTES(X, name##_e4m3_e4m3, width, kE4m3fn, kE4m3fn, promotes)      \
  WF_HOPPER_BYTES(X, name##_e4m3_e5m2, width, kE4m3fn, kE5m2, promotes)        \
  WF_HOPPER_BYTES(X, name##_e5m2_e4m3, width, kE5m2, kE4m3fn, promotes)        \
  WF_HOPPER_BYTES(X, name##_e5m2_e5m2, width, kE5m2, kE5m2, promotes)          \
  WF_HOPPER_BYTES(X, name##_int8, width, kInt8, kInt8, promotes)

#define WF_HOPPER_8BIT_KERNELS(X)                                              \
  WF_HOPPER_BYTE_TYPES(X, gemm_hopper_8bit_wide, 256, false)                   \
  WF_HOPPER_BYTE_TYPES(X, gemm_hopper_8bit_narrow, 64, false)                  \
  WF_HOPPER_BYTE_TYPES(X, gemm_hopper_promoting_wide, 256, true)               \
  WF_HOPPER_BYTE_TYPES(X, gemm_hopper_promoting_narrow, 64, true)

#define WF_GEMM_HELPER_KERNELS(X)                                              \
  X(gemm_decode_panel, GemmDecodePanel)                                        \
  X(gemm_4bit_fp32, Gemm4Fp32)                                                 \
  X(gemm_largest_scales, GemmLargestScales)                                    \
  X(gemm_preshuffle, Preshuffle)                                               \
  X(convert_to_fnuz, ConvertToFnuz)                                            \
  X(gemm_upload, GemmUpload)                                                   \
  X(gemm_join, GemmJoin)                                                       \
  X(gemm_repack, GemmRepack)

#define WF_PROBE_KERNELS(X) X(read_memory, ReadMemory)

// Y takes a module's name and its list.
#define WF_MODULES(Y)                      \
  Y(gemm4_wgmma, WF_GEMM4_WGMMA_KERNELS)   \
  Y(gemm4_phased_wgmma, WF_GEMM4_PHASED_KERNELS) \
  Y(gemm4_mma, WF_GEMM4_MMA_KERNELS)       \
  Y(gemm4_simt, WF_GEMM4_SIMT_KERNELS)     \
  Y(gemm4_simt_tall, WF_GEMM4_SIMT_TALL_KERNELS) \
  Y(gemm_wgmma, WF_HOPPER_GEMM_KERNELS)    \
  Y(gemm_realigned_wgmma, WF_HOPPER_REALIGNED_KERNELS) \
  Y(gemm_4bit_wgmma, WF_HOPPER_4BIT_KERNELS) \
  Y(gemm_shifted_wgmma, WF_HOPPER_SHIFTED_KERNELS) \
  Y(gemm_8bit_wgmma, WF_HOPPER_8BIT_KERNELS) \
  Y(gemm_helpers, WF_GEMM_HELPER_KERNELS)  \
  WF_PORTABLE_GEMM_MODULES(Y)              \
  WF_SCALED_GEMM_MODULES(Y)                \
  Y(quantize, WF_QUANTIZE_KERNELS)         \
  Y(transpose, WF_TRANSPOSE_KERNELS)       \
  Y(cast, WF_CAST_KERNELS)                 \
  Y(probe, WF_PROBE_KERNELS)
// clang-format on

namespace wavefit {

#define WF_ENUMERATOR(name, ...) name,
#define WF_ENUMERATORS(module, kernels) kernels(WF_ENUMERATOR)
#define WF_NAME(name, ...) #name,
#define WF_NAMES(module, kernels) kernels(WF_NAME)
#define WF_ONE(...) 1,
#define WF_SIZE(module, kernels) std::initializer_list<int>{kernels(WF_ONE)}.size(),

// NOLINTNEXTLINE(performance-enum-size): the list may pass 256 without this changing.
enum class Kernel : uint16_t { WF_MODULES(WF_ENUMERATORS) };
enum class Module : uint8_t { WF_MODULES(WF_ENUMERATOR) };

inline constexpr const char* kKernelNames[] = {WF_MODULES(WF_NAMES)};
inline constexpr size_t kModuleSizes[] = {WF_MODULES(WF_SIZE)};
inline constexpr int kKernelCount = std::size(kKernelNames);
inline constexpr int kModuleCount = std::size(kModuleSizes);

#undef WF_ENUMERATOR
#undef WF_ENUMERATORS
#undef WF_NAME
#undef WF_NAMES
#undef WF_ONE
#undef WF_SIZE

constexpr const char* name_of(Kernel kernel) { return kKernelNames[static_cast<int>(kernel)]; }

constexpr Module module_of(Kernel kernel) {
  auto index = static_cast<size_t>(kernel);
  int module = 0;
  while (index >= kModuleSizes[module]) index -= kModuleSizes[module++];
  return static_cast<Module>(module);
}

// A kernel's instances are listed in the order of FloatType.
constexpr Kernel for_type(Kernel bf16_instance, FloatType type) {
  return static_cast<Kernel>(static_cast<int>(bf16_instance) + static_cast<int>(type));
}

}  // namespace wavefit
