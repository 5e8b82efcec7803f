// The CPU GEMM's inner loops, in the best form that this processor can run.
#pragma once

#include <cstdint>

#include "core/floats.h"
#include "formats/bnb4.h"

namespace wavefit::cpu {

inline constexpr int kDotRows = 4;
inline constexpr int kDotMultiple = 16;  // floats in the widest vector
inline constexpr int kInterleavedRuns = 4;

// The product of two floats that are no smaller is not subnormal.
inline constexpr float kTiny = 0x1p-63F;

// Rows of `length` floats, which is a multiple of kDotMultiple.
struct DotOperands {
  const float* weights[kDotRows];
  const float* activations;
  int activation_pitch;
  int tokens;
  int length;
  float* acc;  // token t and row r add to acc[t * acc_pitch + r]
  int acc_pitch;
};

// Byte b of each value of a codebook, for table lookups a byte at a time.
struct BytePlanes {
  const Codebook* codebook;
  alignas(16) uint8_t bytes[4][16];
};

struct InnerLoops {
  const char* name;

  // Expands whole chunks, each under its own scale.
  void (*decode)(const BytePlanes& planes, const uint8_t* packed, const float* scales, int chunks,
                 float* out);

  // Widens 16-bit elements, of which there are a multiple of kDotMultiple.
  void (*widen)(const void* elements, FloatType type, int count, float* out);

  // Puts element i of each of kInterleavedRuns runs side by side, at out + i * pitch.
  void (*interleave)(const float* const* runs, int length, float* out, int pitch);

  // A token's results do not depend on the other tokens, or on how many there are.
  void (*dot)(const DotOperands& operands);

  // Whether any of a multiple of kDotMultiple floats is below kTiny, but not zero.
  bool (*has_tiny)(const float* values, int count);
};

const InnerLoops& inner_loops();

// Null if this processor, or this build, has no SIMD loops. WAVEFIT_SIMD may name a lower level.
const InnerLoops* simd_loops(const char* most);

}  // namespace wavefit::cpu
