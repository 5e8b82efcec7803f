// Expands some runs of a 4-bit weight, which may start at any nibble, to aligned 16-bit ones.
#pragma once

#include "kernels/gemm/epilogue.h"
#include "kernels/nibbles.h"
#include "kernels/scales.h"
#include "layout/simt_tiles.h"

namespace wavefit {

// Neighbouring threads write neighbouring vectors, and the grid has the batches along y. What pads
// a run is zero.
struct GemmDecodePanel {
  using Params = DecodePanelParams;
  static constexpr int kMaxThreads = kGemmHelperThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const NibbleTable table(p.codebook, base);
    isa::let_next_kernel_start();
    isa::wait_for_earlier_kernels();
    const ScaleDecoder decode(p.weight, base + NibbleTables::kNestedCode, isa::thread_x());
    isa::barrier();
    const auto run_vectors = ceil_div<unsigned>(p.length, kElements);
    const int batch = isa::workgroup_y();
    WF_NO_UNROLL
    for (unsigned vector = isa::workgroup_x() * kMaxThreads + isa::thread_x();
         vector < run_vectors * p.runs; vector += isa::grid_x() * kMaxThreads) {
      const unsigned run = vector / run_vectors;
      const int start = static_cast<int>(vector - run * run_vectors) * kElements;
      isa::store(p.to.at<uint16_t>(batch, run, start),
                 expand(p, table, decode, p.first + p.from.index(batch, run, start),
                        lesser(p.length - start, kElements)));
    }
  }

 private:
  static constexpr int kElements = kVectorElements<uint16_t>;

  WF_DEVICE static Words<4> expand(const Params& p, const NibbleTable& table,
                                   const ScaleDecoder& decode, int64_t first, int count) {
    const int odd = static_cast<int>(first & 1);
    const uint8_t* source = p.weight.packed + (first >> 1);
    const int bytes = (odd + count + 1) / 2;
    uint32_t word = gather_word(source, bytes);
    const uint32_t fifth = isa::load_if<uint8_t>(bytes > 4, source + 4);
    StoredScale stored[2];
    load_scales(stored, p.weight, [&](int end) {
      return static_cast<uint32_t>((first + end * (count - 1)) >> kChunkShift);
    });
    // Each byte's low nibble becomes its high one, and the next byte's high one follows.
    if (odd != 0) word = (word << 4 & 0xF0F0F0F0U) | ((word >> 8 | fifth << 24) >> 4 & 0x0F0F0F0FU);
    float scales[2];
    decode(scales, stored);

    const int in_first_chunk = kChunkElements - static_cast<int>(first & (kChunkElements - 1));
    const auto value = [&](int i) {
      const float scaled = table.decode(word, i) * (i < in_first_chunk ? scales[0] : scales[1]);
      return i < count ? scaled : 0.0F;
    };
    Words<4> pairs;
    WF_UNROLL
    for (int i = 0; i < kElements; i += 2)
      pairs[i / 2] = epilogue::narrow(value(i), value(i + 1), p.type);
    return pairs;
  }
};

}  // namespace wavefit
