// Reduces a permuted copy to as few axes as it can.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "ops/transpose/config.h"

namespace wavefit {

// The axes are in the output's order, innermost first. Strides count elements.
struct Permutation {
  struct Axis {
    int64_t size;
    int64_t in_stride;
    int64_t out_stride;

    bool operator==(const Axis&) const = default;
  };

  int bits = 0;
  int rank = 0;
  std::array<Axis, kMaxAxes> axes{};
  int alignment = 0;  // in bytes, up to 16, of the input's address
  int out_alignment = 0;

  bool operator==(const Permutation&) const = default;

  [[nodiscard]] int64_t count() const;

  // The axis whose elements are `stride` apart in the input, or -1.
  [[nodiscard]] int axis_with_in_stride(int64_t stride) const;

  [[nodiscard]] int64_t bytes(int64_t elements) const { return elements * bits / 8; }
};

// Takes sizes and input strides in the output's order, outermost first. Drops axes of size 1,
// merges neighbours that stay together, and folds an innermost axis that stays in place into the
// widest element that alignment allows.
Permutation simplify(std::span<const int64_t> sizes, std::span<const int64_t> in_strides, int bits,
                     int in_alignment, int out_alignment);

}  // namespace wavefit
