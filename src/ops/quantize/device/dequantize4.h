// Expands a 4-bit weight to a contiguous tensor.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/elements.h"
#include "ops/common/tiles.h"
#include "ops/quantize/params.h"

namespace wavefit {

// Neighbouring threads write neighbouring vectors.
template <class T>
class Dequantize4 {
 public:
  using Params = Dequantize4Params;
  static constexpr int kMaxThreads = StreamTile::kThreads;
  static constexpr int kMinResident = 6;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const CodeTable table(p.codebook, base);
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    const int64_t tile = int64_t{isa::workgroup_x()} * kTileElements;
    if (tile + kTileElements <= p.weight.count && is_aligned(p.dense, 16) &&
        is_aligned(p.weight.packed, sizeof(Packed))) {
      expand<true>(p, tile, table, base);
    } else {
      expand<false>(p, tile, table, base);
    }
  }

 private:
  static constexpr int kElements = kVectorElements<T>;
  static constexpr int kVectors = StreamTile::kVectors;
  static constexpr int kTileElements = StreamTile::kBytes / sizeof(T);
  using Packed = std::conditional_t<kElements == 8, uint32_t, uint16_t>;

  template <bool Wide>
  WF_DEVICE static void expand(const Params& p, int64_t tile, const CodeTable& table, int base) {
    const int length =
        Wide ? kTileElements : static_cast<int>(min(p.weight.count - tile, kTileElements));
    const auto first = [](int vector) {
      return (vector * kMaxThreads + isa::thread_x()) * kElements;
    };
    uint32_t packed[kVectors];
    WF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const uint8_t* source = p.weight.packed + tile / 2 + first(v) / 2;
      packed[v] =
          Wide ? isa::load<Packed>(source) : gather_word(source, (length - first(v) + 1) / 2);
    }
    GroupScales::Stored stored[kVectors];
    GroupScales::load(stored, p.weight, [&](int v) {
      return static_cast<uint32_t>(tile >> kChunkShift) +
             (min(first(v), length - 1) >> kChunkShift);
    });
    const Dequant dequant(table, p.weight, base);
    isa::barrier();
    float scales[kVectors];
    dequant.scales(scales, stored);

    WF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float values[kElements];
      WF_UNROLL
      for (int i = 0; i < kElements; ++i) values[i] = dequant.value(packed[v], i, scales[v]);
      T* target = static_cast<T*>(p.dense) + tile + first(v);
      if constexpr (Wide) {
        isa::store(target, round_vector<T>(values));
      } else {
        WF_UNROLL
        for (int i = 0; i < kElements; ++i) {
          isa::store_if(first(v) + i < length, target + i, round_to<T>(values[i]));
        }
      }
    }
  }
};

}  // namespace wavefit
