// mma.sync on FP8, which sm_89 and later have.
#pragma once

#include "isa/isa.h"

namespace wavefit::isa {

// acc[16, 8] += a[16, 32] x b[32, 8] on e4m3, in the layout of mma_16x8x32. On sm_89 and sm_120 the
// sum keeps only about 13 bits.
#if defined(__HIP__)
__attribute__((device)) void mma_16x8x32(Vector<float, 4>& acc, const Words<4>& a, uint32_t b0,
                                         uint32_t b1);
#elif defined(__CUDACC__)
WF_DEVICE void mma_16x8x32(Vector<float, 4>& acc, const Words<4>& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#else
inline void mma_16x8x32(Vector<float, 4>& acc, const Words<4>& a, uint32_t b0, uint32_t b1,
                        sim::Site site = sim::Site::current()) {
  const uint32_t b[] = {b0, b1};
  sim::mma_sync(MatrixType::kFp8, {acc.items, a.items, b}, site);
}
#endif

}  // namespace wavefit::isa
