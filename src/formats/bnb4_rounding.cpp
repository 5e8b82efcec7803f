#include "formats/bnb4_rounding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

namespace wavefit {
namespace {

// A value above i of the sorted `thresholds` gets codes[i].
RoundingTable make_table(std::span<const float> thresholds, std::span<const uint32_t> codes) {
  RoundingTable table{};
  for (int cell = 0; cell < RoundingTable::kSize; ++cell) {
    const float centre = 2.0F * static_cast<float>(cell) / RoundingTable::kLastCell - 1.0F;
    const auto distance = [centre](float threshold) { return std::abs(threshold - centre); };
    const auto nearest = std::ranges::min_element(thresholds, {}, distance) - thresholds.begin();
    table.thresholds[cell] = thresholds[nearest];
    table.codes_below[cell] = codes[nearest];
    table.codes_above[cell] = codes[nearest + 1];
  }
  return table;
}

RoundingTable make_nf4_table() {
  std::array<float, 15> midpoints{};
  std::array<uint32_t, 16> codes{};
  for (uint32_t i = 1; i < codes.size(); ++i) {
    midpoints[i - 1] = (kNf4Codebook.values[i - 1] + kNf4Codebook.values[i]) / 2;
    codes[i] = i;
  }
  return make_table(midpoints, codes);
}

// These decimals define the format: three of them are not quite the midpoints.
RoundingTable make_fp4_table() {
  constexpr std::array kThresholds = {0.00260417F, 0.0859375F, 0.20833333F, 0.29166667F,
                                      0.4166667F,  0.583333F,  0.8333333F};
  constexpr std::array<uint32_t, 8> kCodes = {0, 1, 6, 7, 4, 5, 2, 3};
  return make_table(kThresholds, kCodes);
}

// Zero, one, and for each of seven decades the centres of 2^decade equal parts of it, with both
// signs. Edges count from the nearer end, which gives bitsandbytes' table to the last bit.
NestedCode make_nested_code() {
  NestedCode code = {{0.0F, 1.0F}};
  int size = 2;
  for (int decade = 0; decade < 7; ++decade) {
    const int parts = 1 << decade;
    const float width = (1.0F - 0.1F) / static_cast<float>(parts);
    const auto edge = [&](int i) {
      return i < (parts + 1) / 2 ? std::fma(width, static_cast<float>(i), 0.1F)
                                 : std::fma(width, static_cast<float>(i - parts), 1.0F);
    };
    const auto magnitude = static_cast<float>(std::pow(10.0, decade - 6));
    for (int part = 0; part < parts; ++part) {
      const float value = magnitude * ((edge(part) + edge(part + 1)) / 2);
      code.values[size++] = value;
      code.values[size++] = -value;
    }
  }
  std::ranges::sort(code.values);
  return code;
}

}  // namespace

const RoundingTable& rounding_table(Code4 code) {
  static const RoundingTable nf4 = make_nf4_table();
  static const RoundingTable fp4 = make_fp4_table();
  return code == Code4::kNf4 ? nf4 : fp4;
}

const NestedCode& standard_nested_code() {
  static const NestedCode code = make_nested_code();
  return code;
}

}  // namespace wavefit
