// Reads a packed weight a few elements at a time, in any format, on the host or a device. The fast
// kernels have their own decoders.
#pragma once

#include "formats/packed.h"

namespace wavefit {

WF_HOST_DEVICE float e2m1_value(uint32_t code) {
  // A nibble for each magnitude holds twice its value.
  const auto twice = static_cast<float>(0xC8643210U >> 4 * (code & 7U) & 15U);
  return twice * ((code & 8U) != 0 ? -0.5F : 0.5F);
}

// `Access` has load<T>(address), and to_float(Fp16).
template <class Access>
WF_HOST_DEVICE float scale_value(uint32_t bits, ScaleType type) {
  if (type == ScaleType::kFp16) return Access::to_float(Fp16{static_cast<uint16_t>(bits)});
  if (type == ScaleType::kE8m0)
    return bits == 0xFF ? kNan : bit_cast<float>(bits == 0 ? 1U << 22 : bits << 23);
  if (type == ScaleType::kE4m3) {  // NVFP4's scales have no sign
    if (bits >= 0x7F) return kNan;
    return bits < 8 ? static_cast<float>(bits) * 0x1p-9F
                    : bit_cast<float>((bits << 20) + (120U << 23));
  }
  return bit_cast<float>(type == ScaleType::kBf16 ? bits << 16 : bits);
}

// What eight neighbouring values are made of.
struct StoredOctet {
  struct alignas(packed::kUnitBytes) Unit {
    uint32_t words[4];
  };

  Unit unit;
  float global_scale;
  uint32_t zero;
  uint32_t scale_bits;

  template <class Access>
  WF_HOST_DEVICE void decode(float (&values)[packed::kOctet], const PackedFormat& format,
                             unsigned column) const {
    constexpr uint32_t kOffset = 0x4B000000U;  // 2^23, whose mantissa counts ones
    const unsigned shift = packed::place_of(column, format.bits()).shift;
    const float scale = scale_value<Access>(scale_bits, format.scale_type);
    const auto field = [&](int i) { return unit.words[i / 2] >> shift >> i % 2 * 16; };
    if (is_integer(format.code)) {
      const uint32_t mask = (1U << format.bits()) - 1;
      WF_UNROLL
      for (int i = 0; i < packed::kOctet; ++i)
        values[i] =
            (bit_cast<float>((field(i) & mask) | kOffset) - bit_cast<float>(zero | kOffset)) *
            scale;
    } else {
      WF_UNROLL
      for (int i = 0; i < packed::kOctet; ++i)
        values[i] = e2m1_value(field(i)) * scale * global_scale;
    }
  }
};

// One row. Its columns are the packed ones, whatever the act-order.
template <class Access>
class PackedRow {
 public:
  // `row` counts the padded rows of all batches.
  WF_HOST_DEVICE PackedRow(const PackedWeight& weight, int64_t row)
      : weight_(weight),
        strip_(weight.strip(row >> 4)),
        row_(static_cast<unsigned>(row) % packed::kStripRows) {}

  WF_HOST_DEVICE PackedRow(const PackedWeight& weight, int batch, int row)
      : PackedRow(weight, int64_t{batch} * weight.strips * packed::kStripRows + row) {}

  [[nodiscard]] WF_HOST_DEVICE uint32_t code(unsigned column) const {
    const packed::Place place = packed::place_of(column, weight_.format.bits());
    return Access::template load<uint16_t>(unit(place) + column % packed::kOctet * 2) >>
               place.shift &
           mask();
  }

  [[nodiscard]] WF_HOST_DEVICE uint32_t scale_bits(unsigned column) const {
    const int bytes = size_of(weight_.format.scale_type);
    if (bytes == 1) return Access::template load<uint8_t>(record(column) + packed::slot_of(row_));
    const uint8_t* half = record(column) + 2 * packed::slot_of(row_);
    const uint32_t first = Access::template load<uint16_t>(half);
    if (bytes == 2) return first;
    return first << 16 | Access::template load<uint16_t>(half + 2 * packed::kStripRows);
  }

  [[nodiscard]] WF_HOST_DEVICE uint32_t zero(unsigned column) const {
    if (!weight_.format.has_zeros) return mask() / 2 + 1;
    return Access::template load<uint8_t>(record(column) + weight_.format.zeros_in_record() +
                                          packed::slot_of(row_));
  }

  [[nodiscard]] WF_HOST_DEVICE float global_scale() const {
    if (!weight_.format.has_global_scales()) return 1.0F;
    return Access::template load<float>(strip_ + weight_.global_scales + 4 * packed::slot_of(row_));
  }

  [[nodiscard]] WF_HOST_DEVICE float value(unsigned column) const {
    return unscaled(code(column), zero(column)) * scale(column) * global_scale();
  }

  // Of the eight values from `column` on, which is a multiple of 8.
  [[nodiscard]] WF_HOST_DEVICE StoredOctet stored_octet(unsigned column) const {
    const packed::Place place = packed::place_of(column, weight_.format.bits());
    return {Access::template load<StoredOctet::Unit>(unit(place)), global_scale(), zero(column),
            scale_bits(column)};
  }

  WF_HOST_DEVICE void octet(float (&values)[packed::kOctet], unsigned column) const {
    stored_octet(column).template decode<Access>(values, weight_.format, column);
  }

 private:
  [[nodiscard]] WF_HOST_DEVICE uint32_t mask() const { return (1U << weight_.format.bits()) - 1; }

  [[nodiscard]] WF_HOST_DEVICE const uint8_t* unit(packed::Place place) const {
    return strip_ + (place.cell * packed::kCellBytes + row_ * packed::kCellRowBytes +
                     place.unit * packed::kUnitBytes);
  }

  [[nodiscard]] WF_HOST_DEVICE const uint8_t* record(unsigned column) const {
    return strip_ +
           (weight_.records + (column >> weight_.format.group_shift) * weight_.record_bytes);
  }

  [[nodiscard]] WF_HOST_DEVICE float scale(unsigned column) const {
    return scale_value<Access>(scale_bits(column), weight_.format.scale_type);
  }

  [[nodiscard]] WF_HOST_DEVICE float unscaled(uint32_t own, uint32_t zero_point) const {
    return is_integer(weight_.format.code)
               ? static_cast<float>(static_cast<int>(own) - static_cast<int>(zero_point))
               : e2m1_value(own);
  }

  const PackedWeight& weight_;
  const uint8_t* strip_;
  unsigned row_;
};

// Entry `index` of an order or its inverse. One that was no permutation still stays in bounds.
template <class Access>
WF_HOST_DEVICE int column_at(const int32_t* order, int index, int columns) {
  return clamp(Access::template load<int32_t>(order + index), 0, columns - 1);
}

}  // namespace wavefit
