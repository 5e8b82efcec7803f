// Checked operands of the operations that put a weight into another stored form.
#pragma once

#include "core/matrix.h"
#include "formats/preshuffle.h"

namespace wavefit {

struct ShuffleOperands {
  MatrixStack plain;  // contiguous, if it is the one to be written
  uint8_t* shuffled;
  int64_t batches;
  int64_t rows;
  int64_t k;
  int element_bytes;
  bool inverse;  // from `shuffled` to `plain`

  [[nodiscard]] WF_HOST_DEVICE int64_t pitch() const { return preshuffle::pitch(k, element_bytes); }
  [[nodiscard]] WF_HOST_DEVICE int64_t vectors() const {
    return batches * preshuffle::padded_rows(rows) * pitch() / preshuffle::kVectorBytes;
  }
};

// Contiguous e4m3fn bytes and their scales. An output may be its input.
struct FnuzOperands {
  const uint8_t* bytes;
  uint8_t* new_bytes;
  int64_t count;
  const float* scales;
  float* new_scales;
  int64_t scale_count;
};

// The same bits are worth half in e4m3fnuz, but for its one NaN, which is e4m3fn's negative zero.
WF_HOST_DEVICE constexpr uint32_t fnuz_byte(uint32_t e4m3fn) {
  const uint32_t magnitude = e4m3fn & 0x7FU;
  if (magnitude == 0x7FU) return 0x80U;
  return magnitude == 0 ? 0 : e4m3fn;
}

}  // namespace wavefit
