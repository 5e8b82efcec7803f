// The host never reads a grouped GEMM's offsets, so it cannot refuse ones that decrease or overrun.
// The kernels find those, and make the whole result NaN.
#pragma once

#include "ops/common/device/warp.h"
#include "ops/matmul/common/params.h"

namespace wavefit {

// A whole wave must call this.
WF_DEVICE bool has_bad_offsets(const Matmul& matmul) {
  if (matmul.ragged == Ragged::kNone) return false;
  const int length = matmul.ragged_length();
  const int last = matmul.batches - 1;
  const int lane = isa::opaque(isa::thread_x()) % kWarpSize;
  int bad = 0;
  WF_NO_UNROLL
  for (int first = 0; first <= last; first += 4 * kWarpSize) {
    // Four at a time and with no branch, so that 128 groups wait for memory only once.
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int group = min(first + i * kWarpSize + lane, last);
      const auto end = isa::load<int32_t>(matmul.ends + group);
      const auto before = isa::load<int32_t>(matmul.ends + max(group - 1, 0));
      bad |= end < before ? 1 : 0;
      bad |= static_cast<unsigned>(end) > static_cast<unsigned>(length) ? 1 : 0;
    }
  }
  return isa::wave_uniform(warp_sum(bad)) > 0;
}

// The grid's workgroups divide the rows, and `threads` of each divide the columns.
WF_DEVICE void fill_with_nan(const MatrixStack& out, FloatType type, int batch, int rows,
                             int columns, int thread, int threads) {
  const unsigned workgroups = isa::grid_x() * isa::grid_y();
  const unsigned end = rows;
  WF_NO_UNROLL
  for (unsigned row = isa::workgroup_y() * isa::grid_x() + isa::workgroup_x(); row < end;
       row += workgroups) {
    WF_NO_UNROLL
    for (int column = thread; column < columns; column += threads) {
      // Twice these bits are NaN in fp32 too.
      char* element = static_cast<char*>(out.data) + out.index(batch, row, column) * size_of(type);
      isa::store(element, uint16_t{0x7FFF});
      isa::store(element + size_of(type) - 2, uint16_t{0x7FFF});
    }
  }
}

// Each workgroup calls this with `threads` threads.
WF_DEVICE void fill_with_nan(const Matmul& matmul, int thread, int threads) {
  WF_NO_UNROLL
  for (int batch = 0; batch < (matmul.ragged == Ragged::kK ? matmul.batches : 1); ++batch) {
    fill_with_nan(matmul.out, matmul.out_type, batch, matmul.m, matmul.n, thread, threads);
  }
}

}  // namespace wavefit
