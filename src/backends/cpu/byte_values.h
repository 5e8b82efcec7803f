// What each byte is worth in the 8-bit types.
#pragma once

#include <array>
#include <limits>

#include "core/floats.h"
#include "formats/eight_bit.h"

namespace wavefit::cpu {

constexpr float value_of(int byte, const Format8& format) {
  if (format.type == Type8::kInt8) return static_cast<float>(byte < 0x80 ? byte : byte - 0x100);
  if (format.unsigned_zero && byte == 0x80) return kNan;
  const int exponent = max((byte & 0x7F) >> format.mantissa_bits, 1) - 1;
  const int steps = (byte & 0x7F) - (exponent << format.mantissa_bits);
  const auto step =
      bit_cast<float>((format.least_exponent + exponent - format.mantissa_bits) << 23);
  float magnitude = static_cast<float>(steps) * step;
  if (magnitude > format.largest) {
    const bool infinite = format.type == Type8::kE5m2 && (byte & 3) == 0;
    if (!infinite) return kNan;
    magnitude = std::numeric_limits<float>::infinity();
  }
  return byte < 0x80 ? magnitude : -magnitude;
}

// 256 values, or null for a 16-bit type.
inline const float* byte_values(ElementType type) {
  // In the order of ElementType.
  static constexpr auto kTables = [] {
    constexpr Type8 kTypes[] = {Type8::kE4m3fn, Type8::kE5m2, Type8::kE4m3fnuz, Type8::kE5m2fnuz,
                                Type8::kInt8};
    std::array<std::array<float, 256>, std::size(kTypes)> tables{};
    for (size_t i = 0; i < tables.size(); ++i) {
      for (int byte = 0; byte < 256; ++byte) tables[i][byte] = value_of(byte, format_of(kTypes[i]));
    }
    return tables;
  }();
  if (size_of(type) == 2) return nullptr;
  return kTables[static_cast<int>(type) - static_cast<int>(ElementType::kE4m3fn)].data();
}

}  // namespace wavefit::cpu
