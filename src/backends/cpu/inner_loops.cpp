#include "backends/cpu/inner_loops.h"

#include <cstdlib>

#include "backends/cpu/convert.h"

namespace wavefit::cpu {
namespace {

void decode(const BytePlanes& planes, const uint8_t* packed, const float* scales, int chunks,
            float* out) {
  for (int i = 0; i < chunks * kChunkBytes; ++i, out += 2) {
    out[0] = planes.codebook->values[packed[i] >> 4] * scales[i / kChunkBytes];
    out[1] = planes.codebook->values[packed[i] & 15] * scales[i / kChunkBytes];
  }
}

void widen(const void* elements, FloatType type, int count, float* out) {
  with_type(type, [&]<class T>(T) {
    for (int i = 0; i < count; ++i) out[i] = to_float(static_cast<const T*>(elements)[i]);
  });
}

void interleave(const float* const* runs, int length, float* out, int pitch) {
  for (int i = 0; i < length; ++i, out += pitch) {
    for (int run = 0; run < kInterleavedRuns; ++run) out[run] = runs[run][i];
  }
}

void dot(const DotOperands& operands) {
  const float* activations = operands.activations;
  float* acc = operands.acc;
  for (int token = 0; token < operands.tokens; ++token) {
    for (int row = 0; row < kDotRows; ++row) {
      float lanes[kDotMultiple] = {};
      for (int k = 0; k < operands.length; k += kDotMultiple) {
        for (int i = 0; i < kDotMultiple; ++i)
          lanes[i] += operands.weights[row][k + i] * activations[k + i];
      }
      float sum = 0.0F;
      for (const float lane : lanes) sum += lane;
      acc[row] += sum;
    }
    activations += operands.activation_pitch;
    acc += operands.acc_pitch;
  }
}

bool has_tiny(const float* values, int count) {
  uint32_t least = UINT32_MAX;
  for (int i = 0; i < count; ++i) least = min(least, magnitude_bits(values[i]) - 1);
  return least < magnitude_bits(kTiny) - 1;
}

const InnerLoops& choose_loops() {
#ifdef WF_HAVE_HIGHWAY
  static constexpr InnerLoops kPlain = {"no SIMD", decode, widen, interleave, dot, has_tiny};
  const char* most = std::getenv("WAVEFIT_SIMD");
  if (const InnerLoops* simd = simd_loops(most == nullptr ? "" : most)) return *simd;
#else
  static constexpr InnerLoops kPlain = {
      "no SIMD (built without Highway)", decode, widen, interleave, dot, has_tiny};
#endif
  return kPlain;
}

}  // namespace

const InnerLoops& inner_loops() {
  static const InnerLoops& loops = choose_loops();
  return loops;
}

}  // namespace wavefit::cpu
