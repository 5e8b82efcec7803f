// movmatrix, which only NVIDIA has.
#pragma once

#include "isa/isa.h"

namespace wavefit::isa {

// Transposes a warp's 8 x 8 matrix of 16-bit elements. Lane l has word l % 4 of row l / 4.
WF_DEVICE uint32_t transpose_matrix(uint32_t word) {
#if defined(__CUDACC__) && !defined(__HIP__)
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
#else
  const int lane = thread_index() % kWarpSize;
  const uint32_t even = shuffle(word, lane % 4 * 8 + lane / 8);
  const uint32_t odd = shuffle(word, lane % 4 * 8 + 4 + lane / 8);
  const int shift = lane / 4 % 2 * 16;
  return (even >> shift & 0xFFFFU) | odd >> shift << 16;
#endif
}

}  // namespace wavefit::isa
