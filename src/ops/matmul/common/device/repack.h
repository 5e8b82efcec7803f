// Copies an operand that a main loop cannot read quickly into aligned, contiguous rows.
#pragma once

#include "ops/common/device/striding.h"
#include "ops/matmul/common/params.h"

namespace wavefit {

// Neighbouring threads write neighbouring vectors. Rows are padded with zeros.
struct GemmRepack {
  using Params = RepackParams;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 8;

  WF_DEVICE static void run(const Params& p) {
    const int64_t row_vectors = p.to.row_stride * p.element_bytes / 16;
    stride_over(p.vectors, [&](int64_t vector) {
      const int64_t row = vector / row_vectors;
      const int64_t batch = row < p.rows ? 0 : row / p.rows;
      const uint8_t* source = static_cast<const uint8_t*>(p.from.data) +
                              p.from.index(batch, row - batch * p.rows, 0) * p.element_bytes;
      isa::store(static_cast<Words<4>*>(p.to.data) + vector,
                 read_row_vector(source, p.from.column_stride, p.length, p.element_bytes,
                                 16 * (vector - row * row_vectors)));
    });
  }
};

}  // namespace wavefit
