// AMD's matrix instructions, and where their operands lie in a wave's registers.
//
// Each computes D[m, m] += A[m, k] x B[k, m]. Element e of lane l is A[l % m][k_of(l, e)],
// B[k_of(l, e)][l % m] and D[row_of(l, e)][l % m].
#pragma once

#include <cstdint>

#include "arch/target.h"

namespace wavefit {

// As in AMD's names, Fp8 is e4m3 and Bf8 is e5m2, and of two the first is A's. They are the fnuz
// types on gfx942, and OCP's elsewhere.
enum class MatrixType : uint8_t { kBf16, kFp16, kFp8, kFp8Bf8, kBf8Fp8, kBf8, kInt8, kFp32 };

WF_HOST_DEVICE constexpr int size_of(MatrixType type) {
  if (type == MatrixType::kFp32) return 4;
  return type <= MatrixType::kFp16 ? 2 : 1;
}
WF_HOST_DEVICE constexpr bool is_fp8(MatrixType type) {
  return size_of(type) == 1 && type != MatrixType::kInt8;
}

// The type of A alone, and of B.
WF_HOST_DEVICE constexpr MatrixType type_of_a(MatrixType type) {
  if (type == MatrixType::kFp8Bf8) return MatrixType::kFp8;
  return type == MatrixType::kBf8Fp8 ? MatrixType::kBf8 : type;
}
WF_HOST_DEVICE constexpr MatrixType type_of_b(MatrixType type) {
  if (type == MatrixType::kFp8Bf8) return MatrixType::kBf8;
  return type == MatrixType::kBf8Fp8 ? MatrixType::kFp8 : type;
}

// The K of the target's instruction on 16 rows of `type`, or 0 if it has none.
WF_HOST_DEVICE constexpr int matrix_k(const Target& target, MatrixType type) {
  if (size_of(type) == 2) return target.k_16_bit;
  return is_fp8(type) ? target.k_fp8 : target.k_int8;
}

struct MatrixInstruction {
  MatrixUnit unit;
  MatrixType type;
  int m;
  int k;

  constexpr bool operator==(const MatrixInstruction&) const = default;

  [[nodiscard]] WF_HOST_DEVICE constexpr int lanes() const {
    return unit == MatrixUnit::kMfma ? 64 : 32;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int element_bytes() const { return size_of(type); }

  // Of one lane. On RDNA3 the two halves of the wave hold the same A and B.
  [[nodiscard]] WF_HOST_DEVICE constexpr int elements() const {
    return unit == MatrixUnit::kRdna3Wmma ? k : m * k / lanes();
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int words() const {
    return elements() * element_bytes() / 4;
  }
  [[nodiscard]] WF_HOST_DEVICE constexpr int accumulators() const { return m * m / lanes(); }

  [[nodiscard]] WF_HOST_DEVICE constexpr int k_of(int lane, int element) const {
    if (unit == MatrixUnit::kRdna3Wmma) return element;
    if (unit == MatrixUnit::kRdna4Wmma && element_bytes() == 2)
      return element / 4 * 8 + lane / 16 * 4 + element % 4;
    if (k == 128) return element / 16 * 64 + lane / 16 * 16 + element % 16;
    return lane / m * elements() + element;
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr int row_of(int lane, int i) const {
    if (unit == MatrixUnit::kRdna3Wmma) return 2 * i + lane / 16;
    if (unit == MatrixUnit::kRdna4Wmma) return lane / 16 * 8 + i;
    return i / 4 * 8 + lane / m * 4 + i % 4;
  }
};

// X takes the mnemonic, the type, m and k, then the builtin and the element type of its operands.
// clang-format off
#define WF_CDNA3_MATRIX_INSTRUCTIONS(X)                                                     \
  X(v_mfma_f32_16x16x16_bf16, kMfma, kBf16, 16, 16, mfma_f32_16x16x16bf16_1k, short)        \
  X(v_mfma_f32_32x32x8_bf16, kMfma, kBf16, 32, 8, mfma_f32_32x32x8bf16_1k, short)           \
  X(v_mfma_f32_16x16x16_f16, kMfma, kFp16, 16, 16, mfma_f32_16x16x16f16, _Float16)          \
  X(v_mfma_f32_32x32x8_f16, kMfma, kFp16, 32, 8, mfma_f32_32x32x8f16, _Float16)             \
  X(v_mfma_f32_16x16x32_fp8_fp8, kMfma, kFp8, 16, 32, mfma_f32_16x16x32_fp8_fp8, long)      \
  X(v_mfma_f32_16x16x32_fp8_bf8, kMfma, kFp8Bf8, 16, 32, mfma_f32_16x16x32_fp8_bf8, long)   \
  X(v_mfma_f32_16x16x32_bf8_fp8, kMfma, kBf8Fp8, 16, 32, mfma_f32_16x16x32_bf8_fp8, long)   \
  X(v_mfma_f32_16x16x32_bf8_bf8, kMfma, kBf8, 16, 32, mfma_f32_16x16x32_bf8_bf8, long)      \
  X(v_mfma_f32_32x32x16_fp8_fp8, kMfma, kFp8, 32, 16, mfma_f32_32x32x16_fp8_fp8, long)      \
  X(v_mfma_i32_16x16x32_i8, kMfma, kInt8, 16, 32, mfma_i32_16x16x32_i8, long)               \
  X(v_mfma_i32_32x32x16_i8, kMfma, kInt8, 32, 16, mfma_i32_32x32x16_i8, long)               \
  X(v_mfma_f32_16x16x4_f32, kMfma, kFp32, 16, 4, mfma_f32_16x16x4f32, float)                \
  X(v_mfma_f32_32x32x2_f32, kMfma, kFp32, 32, 2, mfma_f32_32x32x2f32, float)

// gfx950 has these beside gfx942's.
#define WF_CDNA4_MATRIX_INSTRUCTIONS(X)                                                     \
  X(v_mfma_f32_16x16x32_bf16, kMfma, kBf16, 16, 32, mfma_f32_16x16x32_bf16, __bf16)         \
  X(v_mfma_f32_32x32x16_bf16, kMfma, kBf16, 32, 16, mfma_f32_32x32x16_bf16, __bf16)         \
  X(v_mfma_f32_16x16x32_f16, kMfma, kFp16, 16, 32, mfma_f32_16x16x32_f16, _Float16)         \
  X(v_mfma_f32_32x32x16_f16, kMfma, kFp16, 32, 16, mfma_f32_32x32x16_f16, _Float16)         \
  X(v_mfma_i32_16x16x64_i8, kMfma, kInt8, 16, 64, mfma_i32_16x16x64_i8, int)                \
  X(v_mfma_i32_32x32x32_i8, kMfma, kInt8, 32, 32, mfma_i32_32x32x32_i8, int)

// One more of gfx950's, which takes the operands' formats as arguments.
#define WF_CDNA4_F8F6F4_INSTRUCTIONS(X)                                                     \
  X(v_mfma_f32_16x16x128_f8f6f4, kMfma, kFp8, 16, 128)                                      \
  X(v_mfma_f32_16x16x128_f8f6f4, kMfma, kFp8Bf8, 16, 128)                                   \
  X(v_mfma_f32_16x16x128_f8f6f4, kMfma, kBf8Fp8, 16, 128)                                   \
  X(v_mfma_f32_16x16x128_f8f6f4, kMfma, kBf8, 16, 128)

#define WF_RDNA3_MATRIX_INSTRUCTIONS(X)                                                     \
  X(v_wmma_f32_16x16x16_bf16, kRdna3Wmma, kBf16, 16, 16, wmma_f32_16x16x16_bf16_w32, short) \
  X(v_wmma_f32_16x16x16_f16, kRdna3Wmma, kFp16, 16, 16, wmma_f32_16x16x16_f16_w32, _Float16) \
  X(v_wmma_i32_16x16x16_iu8, kRdna3Wmma, kInt8, 16, 16, wmma_i32_16x16x16_iu8_w32, int)

#define WF_RDNA4_MATRIX_INSTRUCTIONS(X)                                                             \
  X(v_wmma_f32_16x16x16_bf16, kRdna4Wmma, kBf16, 16, 16, wmma_f32_16x16x16_bf16_w32_gfx12, short)   \
  X(v_wmma_f32_16x16x16_f16, kRdna4Wmma, kFp16, 16, 16, wmma_f32_16x16x16_f16_w32_gfx12, _Float16)  \
  X(v_wmma_f32_16x16x16_fp8_fp8, kRdna4Wmma, kFp8, 16, 16, wmma_f32_16x16x16_fp8_fp8_w32_gfx12, int) \
  X(v_wmma_f32_16x16x16_fp8_bf8, kRdna4Wmma, kFp8Bf8, 16, 16, wmma_f32_16x16x16_fp8_bf8_w32_gfx12, int) \
  X(v_wmma_f32_16x16x16_bf8_fp8, kRdna4Wmma, kBf8Fp8, 16, 16, wmma_f32_16x16x16_bf8_fp8_w32_gfx12, int) \
  X(v_wmma_f32_16x16x16_bf8_bf8, kRdna4Wmma, kBf8, 16, 16, wmma_f32_16x16x16_bf8_bf8_w32_gfx12, int) \
  X(v_wmma_i32_16x16x16_iu8, kRdna4Wmma, kInt8, 16, 16, wmma_i32_16x16x16_iu8_w32_gfx12, int)

#define WF_MATRIX_INSTRUCTION(unit, type, m, k) MatrixInstruction{MatrixUnit::unit, MatrixType::type, m, k}
// clang-format on

}  // namespace wavefit
