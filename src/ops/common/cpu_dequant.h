// Expands any run of a 4-bit weight to floats.
#pragma once

#include <algorithm>
#include <cstring>

#include "backends/cpu/inner_loops.h"
#include "core/matrix.h"
#include "formats/packed_reader.h"
#include "formats/quantized_weight.h"
#include "ops/common/cpu_access.h"

namespace wavefit::cpu {

class Dequant {
 public:
  static constexpr int kMaxRun = 512;

  // A run may start and end inside a chunk, and is followed by zeros.
  struct alignas(64) Buffer {
    float values[kMaxRun + 2 * kChunkElements + kDotMultiple];  // an odd count of cache lines
  };

  explicit Dequant(const QuantizedWeight& weight) : weight_(weight.bnb), packed_(weight.packed) {
    planes_.codebook = &codebook(weight_.code);
    for (int code = 0; code < 16; ++code) {
      const auto bits = bit_cast<uint32_t>(planes_.codebook->values[code]);
      for (int byte = 0; byte < 4; ++byte) planes_.bytes[byte][code] = bits >> (8 * byte);
    }
  }

  // Gives where in `buffer` element `first` is. Zeros pad the run to a multiple of kDotMultiple.
  const float* decode(int64_t first, int length, Buffer& buffer) const {
    if (packed_) return decode_packed(*packed_, first, length, buffer);
    const int lead = static_cast<int>(first % kChunkElements);
    const int64_t first_chunk = first / kChunkElements;
    const int chunks = ceil_div(lead + length, kChunkElements);
    float scales[kMaxRun / kChunkElements + 1];
    load_scales(first_chunk, chunks, scales);

    const uint8_t* packed = weight_.packed + first_chunk * kChunkBytes;
    const int64_t bytes_left = weight_.bytes() - first_chunk * kChunkBytes;
    const int64_t whole = min(bytes_left / kChunkBytes, chunks);
    loops_.decode(planes_, packed, scales, static_cast<int>(whole), buffer.values);
    if (whole < chunks) {
      uint8_t last[kChunkBytes] = {};
      std::memcpy(last, packed + whole * kChunkBytes, bytes_left % kChunkBytes);
      loops_.decode(planes_, last, scales + whole, 1, buffer.values + whole * kChunkElements);
    }
    float* run = buffer.values + lead;
    std::fill(run + length, run + round_up(length, kDotMultiple), 0.0F);
    return run;
  }

  void prefetch(int64_t element) const {
    if (!packed_) __builtin_prefetch(weight_.packed + element / 2);
  }

 private:
  static const float* decode_packed(const PackedWeight& weight, int64_t first, int length,
                                    Buffer& buffer) {
    const int64_t row = first >> kPackedRowShift;
    const PackedRow<Access> own(weight, row);
    const int32_t* inverse =
        weight.inverse_order(static_cast<int>(row / packed::kStripRows / weight.strips));
    for (int i = 0; i < length; ++i) {
      const int column = static_cast<int>(first) + i;
      buffer.values[i] = own.value(
          weight.format.has_order ? column_at<Access>(inverse, column, weight.columns) : column);
    }
    std::fill(buffer.values + length, buffer.values + round_up(length, kDotMultiple), 0.0F);
    return buffer.values;
  }

  void load_scales(int64_t first_chunk, int chunks, float* scales) const {
    const int shift = weight_.block_shift - kChunkShift;
    if (!weight_.nested()) {
      const auto* absmax = static_cast<const float*>(weight_.absmax);
      for (int i = 0; i < chunks; ++i) scales[i] = absmax[(first_chunk + i) >> shift];
      return;
    }
    const auto* indices = static_cast<const uint8_t*>(weight_.absmax);
    const float offset = *weight_.nested_offset;
    for (int i = 0; i < chunks; ++i) {
      const int64_t block = (first_chunk + i) >> shift;
      scales[i] =
          weight_.nested_code[indices[block]] * weight_.nested_absmax[block >> kNestedShift] +
          offset;
    }
  }

  Weight4bit weight_;
  std::optional<PackedWeight> packed_;
  const InnerLoops& loops_ = inner_loops();
  BytePlanes planes_{};
};

}  // namespace wavefit::cpu
