// Reads the block scales of a 4-bit weight, plain or nested.
#pragma once

#include "core/matrix.h"
#include "formats/bnb4.h"
#include "isa/isa.h"

namespace wavefit {

// A scale as it is stored. Loading and decoding are apart so that work can hide the load.
struct StoredScale {
  uint32_t absmax;
  float nested_absmax;
};

template <bool Nested>
WF_DEVICE StoredScale load_scale(const Weight4bit& weight, uint32_t chunk) {
  const uint32_t block = chunk >> (weight.block_shift - kChunkShift);
  if constexpr (Nested) {
    return {isa::load<uint8_t>(static_cast<const uint8_t*>(weight.absmax) + block),
            isa::load<float>(weight.nested_absmax + (block >> kNestedShift))};
  } else {
    return {isa::load<uint32_t>(static_cast<const float*>(weight.absmax) + block), 0.0F};
  }
}

// Loads the scales of `Count` chunks, behind one branch on the format.
template <int Count, class ChunkOf>
WF_DEVICE void load_scales(StoredScale (&scales)[Count], const Weight4bit& weight,
                           const ChunkOf& chunk_of) {
  if (weight.nested()) {
    WF_UNROLL
    for (int i = 0; i < Count; ++i) scales[i] = load_scale<true>(weight, chunk_of(i));
  } else {
    WF_UNROLL
    for (int i = 0; i < Count; ++i) scales[i] = load_scale<false>(weight, chunk_of(i));
  }
}

class ScaleDecoder {
 public:
  // Copies the nested code to kNestedCodeSize floats of shared memory at `code`. Callers
  // number themselves from 0 in `thread`, and pass a barrier before they decode.
  WF_DEVICE ScaleDecoder(const Weight4bit& weight, int code, int thread)
      : nested_(weight.nested()), code_(code) {
    if (!nested_) return;
    offset_ = isa::load<float>(weight.nested_offset);
    // Loads first, so that even a workgroup of one warp waits for memory only once.
    constexpr int kPerLane = kNestedCodeSize / kWarpSize;
    if (thread < kWarpSize) {
      float values[kPerLane];
      WF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        values[i] = isa::load<float>(weight.nested_code + thread + i * kWarpSize);
      }
      WF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        isa::store_shared(code + 4 * (thread + i * kWarpSize), values[i]);
      }
    }
  }

  template <int Count>
  WF_DEVICE void operator()(float (&scales)[Count], const StoredScale (&stored)[Count]) const {
    if (nested_) {
      WF_UNROLL
      for (int i = 0; i < Count; ++i) {
        const auto code = isa::load_shared<float>(code_ + 4 * static_cast<int>(stored[i].absmax));
        scales[i] = isa::rounded_product(code, stored[i].nested_absmax) + offset_;
      }
    } else {
      WF_UNROLL
      for (int i = 0; i < Count; ++i) scales[i] = bit_cast<float>(stored[i].absmax);
    }
  }

 private:
  bool nested_;
  int code_;
  float offset_ = 0.0F;
};

}  // namespace wavefit
