// Copies an operand that a main loop cannot read quickly into lines that it can.
#pragma once

#include "kernels/elements.h"
#include "kernels/gemm/params.h"
#include "kernels/unaligned.h"

namespace wavefit {

// Neighbouring threads write neighbouring vectors. What pads a line is zero.
struct GemmRepack {
  using Params = RepackParams;
  static constexpr int kMaxThreads = kGemmHelperThreads;
  static constexpr int kMinResident = 8;

  WF_DEVICE static void run(const Params& p) {
    isa::let_next_kernel_start();
    isa::wait_for_earlier_kernels();
    const int64_t step = int64_t{isa::grid_x()} * kMaxThreads;
    WF_NO_UNROLL
    for (int64_t vector = int64_t{isa::workgroup_x()} * kMaxThreads + isa::thread_x();
         vector < p.vectors; vector += step) {
      isa::store(static_cast<Words<4>*>(p.to.data) + vector, read(p, vector));
    }
  }

 private:
  static constexpr int kElements = kVectorElements<uint16_t>;

  WF_DEVICE static Words<4> read(const Params& p, int64_t vector) {
    const int64_t line = vector / (p.to.row_stride / kElements);
    const int64_t batch = line < p.lines ? 0 : line / p.lines;
    const int64_t first = vector * kElements - line * p.to.row_stride;
    const auto* source = p.from.at<uint16_t>(batch, line - batch * p.lines, 0);
    // Aligned vectors reach beyond the elements wanted, so a line's two ends go the slow way.
    if (p.from.column_stride != 1 || first == 0 || first + 2 * kElements > p.length)
      return gather_vector(source, p.from.column_stride, first, int64_t{p.length});
    Window<1, true> window;
    window.load<false>(reinterpret_cast<const uint8_t*>(source + first), 16, {});
    return window[0];
  }
};

}  // namespace wavefit
