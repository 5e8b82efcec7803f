// The stored 4-bit format, which is bitsandbytes'. docs/formats.md describes it in full.
//
// The tensor is flattened. Element i is a nibble of byte i / 2, the high one when i is even, and
// stands for values[nibble] * scale[i / block_size].
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace wavefit {

enum class Code4 : uint8_t { kNf4, kFp4 };

inline constexpr int kMinBlockSize = 32;
inline constexpr int kMaxBlockSize = 4096;
inline constexpr int kNestedShift = 8;  // log2 of the blocks that share a nested_absmax
inline constexpr int kNestedBlocks = 1 << kNestedShift;
inline constexpr int kNestedCodeSize = 256;

// A chunk is 16 packed bytes. It is the widest load, and never spans two blocks.
inline constexpr int kChunkShift = 5;
inline constexpr int kChunkElements = 1 << kChunkShift;
inline constexpr int kChunkBytes = kChunkElements / 2;

// Kernels count chunks in 32 bits.
inline constexpr int64_t kMaxWeightElements = int64_t{1} << 36;

struct Codebook {
  float values[16];
};

inline constexpr Codebook kNf4Codebook = {{-1.0F, -0.696192801F, -0.525073051F, -0.394917488F,
                                           -0.284441382F, -0.184773430F, -0.0910500363F, 0.0F,
                                           0.0795802996F, 0.160930201F, 0.246112302F, 0.337915242F,
                                           0.440709829F, 0.562617004F, 0.722956836F, 1.0F}};

// Not OCP's E2M1. Bit 3 is the sign.
inline constexpr Codebook kFp4Codebook = {{0.0F, 1.0F / 192, 2.0F / 3, 1.0F, 1.0F / 3, 0.5F,
                                           1.0F / 6, 0.25F, -0.0F, -1.0F / 192, -2.0F / 3, -1.0F,
                                           -1.0F / 3, -0.5F, -1.0F / 6, -0.25F}};

constexpr const Codebook& codebook(Code4 code) {
  return code == Code4::kNf4 ? kNf4Codebook : kFp4Codebook;
}

// Where element i of a little-endian word of packed bytes starts, in bits.
WF_HOST_DEVICE constexpr int nibble_shift(int i) { return 4 * (i ^ 1); }

// All that a planner needs to know of how a 4-bit weight is stored.
struct WeightFormat {
  Code4 code = Code4::kNf4;
  int group_size = 64;  // elements that share a scale
  bool nested = false;  // the scales are bytes, which have scales of their own

  bool operator==(const WeightFormat&) const = default;
};

struct Weight4bit {
  uint8_t* packed;
  void* absmax;  // a float per block or, when nested, an index into nested_code
  float* nested_absmax;
  float* nested_code;  // null unless nested
  float* nested_offset;
  int64_t count;
  int block_shift;  // log2 of the block size
  Code4 code;

  [[nodiscard]] WeightFormat format() const { return {code, 1 << block_shift, nested()}; }
  [[nodiscard]] WF_HOST_DEVICE bool nested() const { return nested_code != nullptr; }
  [[nodiscard]] WF_HOST_DEVICE int64_t bytes() const { return (count + 1) / 2; }
  [[nodiscard]] WF_HOST_DEVICE int64_t blocks() const {
    return (count + (int64_t{1} << block_shift) - 1) >> block_shift;
  }
};

// For a kernel, which cannot reach codebook().
struct CodedWeight : Weight4bit {
  Codebook codebook;

  static CodedWeight of(const Weight4bit& weight) {
    return {weight, wavefit::codebook(weight.code)};
  }
};

}  // namespace wavefit
