// Copies an operand that a main loop cannot read quickly into lines that it can.
#pragma once

#include "ops/common/device/striding.h"
#include "ops/matmul/common/params.h"

namespace wavefit {

// Neighbouring threads write neighbouring vectors. What pads a line is zero.
struct GemmRepack {
  using Params = RepackParams;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 8;

  WF_DEVICE static void run(const Params& p) {
    const int64_t line_vectors = p.to.row_stride * p.element_bytes / 16;
    stride_over(p.vectors, [&](int64_t vector) {
      const int64_t line = vector / line_vectors;
      const int64_t batch = line < p.lines ? 0 : line / p.lines;
      const uint8_t* source = static_cast<const uint8_t*>(p.from.data) +
                              p.from.index(batch, line - batch * p.lines, 0) * p.element_bytes;
      isa::store(static_cast<Words<4>*>(p.to.data) + vector,
                 read_line_vector(source, p.from.column_stride, p.length, p.element_bytes,
                                  16 * (vector - line * line_vectors)));
    });
  }
};

}  // namespace wavefit
