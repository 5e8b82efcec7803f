// Puts a weight into another stored form.
#pragma once

#include "ops/common/device/striding.h"
#include "ops/convert/params.h"

namespace wavefit {

// Neighbouring threads take neighbouring vectors of the preshuffled side, in either direction.
struct Preshuffle {
  using Params = ShuffleOperands;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    stride_over(p.vectors(), [&](int64_t vector) {
      const auto [stacked_row, byte] = preshuffle::coords_of_vector(vector, p.pitch());
      const int64_t batch = p.batches == 1 ? 0 : stacked_row / preshuffle::padded_rows(p.rows);
      const int64_t row = stacked_row - batch * preshuffle::padded_rows(p.rows);
      const int64_t rest = row < p.rows ? p.k * p.element_bytes - byte : 0;
      uint8_t* start =
          static_cast<uint8_t*>(p.plain.data) + p.plain.index(batch, row, 0) * p.element_bytes;
      uint8_t* shuffled = p.shuffled + vector * preshuffle::kVectorBytes;
      if (p.inverse) {
        if (rest > 0)
          store_anywhere(start + byte, isa::load<Words<4>>(shuffled),
                         static_cast<int>(min(rest, preshuffle::kVectorBytes)));
      } else {
        isa::store(shuffled, rest > 0 ? read_row_vector(start, p.plain.column_stride, p.k,
                                                        p.element_bytes, byte)
                                      : Words<4>{});
      }
    });
  }
};

struct ConvertToFnuz {
  using Params = FnuzOperands;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& p) {
    const int64_t vectors =
        is_aligned(p.bytes, 16) && is_aligned(p.new_bytes, 16) ? p.count / 16 : 0;
    const int64_t odd_bytes = p.count - 16 * vectors;
    stride_over(max(max(vectors, odd_bytes), p.scale_count), [&](int64_t i) {
      if (i < vectors)
        isa::store(p.new_bytes + 16 * i, converted(isa::load<Words<4>>(p.bytes + 16 * i)));
      if (i < odd_bytes) {
        const int64_t at = 16 * vectors + i;
        isa::store(p.new_bytes + at,
                   static_cast<uint8_t>(fnuz_byte(isa::load<uint8_t>(p.bytes + at))));
      }
      if (i < p.scale_count) isa::store(p.new_scales + i, 2 * isa::load<float>(p.scales + i));
    });
  }

 private:
  WF_DEVICE static Words<4> converted(const Words<4>& vector) {
    Words<4> result = {};
    WF_UNROLL
    for (int i = 0; i < 16; ++i)
      result[i / 4] |= fnuz_byte(vector[i / 4] >> i % 4 * 8 & 0xFFU) << i % 4 * 8;
    return result;
  }
};

}  // namespace wavefit
