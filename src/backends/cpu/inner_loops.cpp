#include "backends/cpu/inner_loops.h"

#include <algorithm>
#include <cstdlib>

#include "backends/cpu/convert.h"
#include "backends/cpu/plain_tiles.h"

namespace wavefit::cpu {
namespace {

void widen(const void* elements, FloatType type, int count, float* out) {
  with_type(type, [&]<class T>(T) {
    for (int i = 0; i < count; ++i) out[i] = to_float(static_cast<const T*>(elements)[i]);
  });
}

void narrow(const float* values, FloatType type, int count, void* out) {
  with_type(type, [&]<class T>(T) {
    std::transform(values, values + count, static_cast<T*>(out), round_to<T>);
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
  constexpr const char* kName = "no SIMD";
  const char* most = std::getenv("WAVEFIT_SIMD");
  if (const InnerLoops* simd = simd_loops(most == nullptr ? "" : most)) return *simd;
#else
  constexpr const char* kName = "no SIMD (built without Highway)";
#endif
  static const InnerLoops plain = {kName,   plain_tile_loops(), widen, narrow, interleave, dot,
                                   has_tiny};
  return plain;
}

}  // namespace

const InnerLoops& inner_loops() {
  static const InnerLoops& loops = choose_loops();
  return loops;
}

}  // namespace wavefit::cpu
