// Carries out the transposes. A null `gpu` is the CPU.
#pragma once

#include "backends/gpu.h"
#include "ops/common/float_matrices.h"
#include "ops/transpose/plan.h"

namespace wavefit {

struct TransposeOperands {
  const uint8_t* in;
  uint8_t* out;
  ByteRange readable;  // from the input's first byte to its last
  bool high_nibble_first;
};

struct CastTransposeOperands {
  FloatMatrices x;
  const float* scale_address;  // on the device; null to use `scale`
  float scale;
  uint8_t* plain;
  uint8_t* transposed;
  float* amax;
};

void transpose(Gpu* gpu, const Permutation& permutation, const TransposeOperands& operands,
               const Submission& submission);
void cast_transpose(Gpu* gpu, const CastTransposeProblem& problem,
                    const CastTransposeOperands& operands, const Submission& submission);

namespace cpu {

void transpose(const Permutation& permutation, const TransposeOperands& operands);
void cast_transpose(const CastTransposeOperands& operands);

}  // namespace cpu

}  // namespace wavefit
