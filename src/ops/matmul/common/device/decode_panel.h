// Decodes rows of a 4-bit weight, which may start at any nibble, to aligned 16-bit rows.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/packed_dequant.h"
#include "ops/common/tiles.h"
#include "ops/matmul/common/device/epilogue.h"

namespace wavefit {

// Neighbouring threads write neighbouring vectors, and the grid has the batches along y. Rows are
// padded with zeros. A small panel's time is all latency, so a thread waits for memory only once.
template <class Decoder>
struct GemmDecodePanel {
  using Params = DecodePanelParams<typename Decoder::Weight>;
  static constexpr int kMaxThreads = StreamTile::kThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    isa::pdl_launch_dependents();
    const int batch = isa::workgroup_y();
    const auto row_vectors = ceil_div<unsigned>(p.length, kElements);
    const unsigned row_step = kMaxThreads / row_vectors;
    const unsigned own = isa::workgroup_x() * kVectors * kMaxThreads + isa::thread_x();
    unsigned rows[kVectors] = {own / row_vectors};
    unsigned vectors[kVectors] = {own - rows[0] * row_vectors};
    WF_UNROLL
    for (int i = 1; i < kVectors; ++i) {
      vectors[i] = vectors[i - 1] + kMaxThreads - row_step * row_vectors;
      const bool wraps = vectors[i] >= row_vectors;
      rows[i] = rows[i - 1] + row_step + (wraps ? 1 : 0);
      vectors[i] -= wraps ? row_vectors : 0;
    }
    const auto first = [&](int i) {
      return p.first + batch * p.from.batch_stride + min(rows[i], p.rows - 1) * p.from.row_stride +
             vectors[i] * kElements;
    };
    const auto count = [&](int i) {
      return min(p.length - static_cast<int>(vectors[i]) * kElements, kElements);
    };

    isa::pdl_wait();
    const bool whole =
        Decoder::has_whole_vectors(p.weight, p.length | static_cast<int>(p.from.row_stride));
    typename Decoder::Fetched fetched[kVectors] = {};
    if (whole) {
      WF_UNROLL
      for (int i = 0; i < kVectors; ++i) fetched[i] = Decoder::fetch(p.weight, first(i));
    }
    const Decoder dequant(p.weight, isa::shared_base());
    isa::barrier();
    WF_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (rows[i] >= static_cast<unsigned>(p.rows)) return;
      float values[kElements];
      if (whole) {
        dequant.decode(values, fetched[i], p.weight, first(i));
      } else {
        dequant.vector(values, p.weight, first(i), count(i));
      }
      isa::store(
          static_cast<uint16_t*>(p.to.data) + batch * p.to.batch_stride +
              rows[i] * p.to.row_stride + vectors[i] * kElements,
          p.type == FloatType::kBf16 ? round_vector<Bf16>(values) : round_vector<Fp16>(values));
    }
  }

 private:
  static constexpr int kElements = Decoder::kVector;
  static constexpr int kVectors = StreamTile::kVectors;
};

}  // namespace wavefit
