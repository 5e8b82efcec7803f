// Decodes rows of a 4-bit weight, which may start at any nibble, to aligned 16-bit rows.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/packed_dequant.h"
#include "ops/common/tiles.h"
#include "ops/matmul/common/device/epilogue.h"

namespace wavefit {

// Neighbouring threads write neighbouring vectors, and the grid has the batches along y. Rows are
// padded with zeros.
template <class Decoder>
struct GemmDecodePanel {
  using Params = DecodePanelParams<typename Decoder::Weight>;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    isa::pdl_wait();
    const Decoder dequant(p.weight, isa::shared_base());
    isa::barrier();
    const auto row_vectors = ceil_div<unsigned>(p.length, kElements);
    const int batch = isa::workgroup_y();
    WF_NO_UNROLL
    for (unsigned vector = isa::workgroup_x() * kMaxThreads + isa::thread_x();
         vector < row_vectors * p.rows; vector += isa::grid_x() * kMaxThreads) {
      const unsigned row = vector / row_vectors;
      const int start = static_cast<int>(vector - row * row_vectors) * kElements;
      isa::store(p.to.template at<uint16_t>(batch, row, start),
                 expand(p, dequant, p.first + p.from.index(batch, row, start),
                        min(p.length - start, kElements)));
    }
  }

 private:
  static constexpr int kElements = Decoder::kVector;

  WF_DEVICE static Words<4> expand(const Params& p, const Decoder& dequant, int64_t first,
                                   int count) {
    float values[kElements];
    dequant.vector(values, p.weight, first, count);
    Words<4> pairs;
    WF_UNROLL
    for (int i = 0; i < kElements; i += 2)
      pairs[i / 2] = epilogue::narrow(values[i], values[i + 1], p.type);
    return pairs;
  }
};

}  // namespace wavefit
