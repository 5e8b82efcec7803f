// Decodes eight neighbouring elements of a 4-bit weight, which may start at any nibble.
#pragma once

#include "ops/common/device/nibbles.h"
#include "ops/common/device/scales.h"

namespace wavefit {

inline constexpr int kDecodedVector = 8;

// The first `count` are the weight's from element `first` on, and the rest are zeros. `count` is at
// least 1.
WF_DEVICE void decode_vector(float (&values)[kDecodedVector], const Weight4bit& weight,
                             const NibbleTable& table, const ScaleDecoder& decode, int64_t first,
                             int count) {
  const int odd = static_cast<int>(first & 1);
  const uint8_t* source = weight.packed + (first >> 1);
  const int bytes = (odd + count + 1) / 2;
  uint32_t word = gather_word(source, bytes);
  const uint32_t fifth = isa::load_if<uint8_t>(bytes > 4, source + 4);
  StoredScale stored[2];
  load_scales(stored, weight, [&](int end) {
    return static_cast<uint32_t>((first + end * (count - 1)) >> kChunkShift);
  });
  // Each byte's low nibble becomes its high one, and the next byte's high one follows.
  if (odd != 0) word = (word << 4 & 0xF0F0F0F0U) | ((word >> 8 | fifth << 24) >> 4 & 0x0F0F0F0FU);
  float scales[2];
  decode(scales, stored);

  const int in_first_chunk = kChunkElements - static_cast<int>(first & (kChunkElements - 1));
  WF_UNROLL
  for (int i = 0; i < kDecodedVector; ++i) {
    const float scaled = table.decode(word, i) * (i < in_first_chunk ? scales[0] : scales[1]);
    values[i] = i < count ? scaled : 0.0F;
  }
}

}  // namespace wavefit
