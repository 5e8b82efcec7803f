// Eight neighbouring elements of a row, in the registers that they were loaded into.
#pragma once

#include "ops/common/device/elements.h"

namespace wavefit {

template <class T>
struct Octet {
  static constexpr int kVectors = sizeof(T) / 2;

  Words<4> vectors[kVectors];

  // Those from `first` on, with zeros past `length`. `Aligned` says that the row is contiguous,
  // starts on 16 bytes and has whole octets.
  template <bool Aligned>
  WF_DEVICE static Octet load(const T* row, int64_t stride, int first, int length) {
    Octet octet;
    WF_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int own = first + i * kVectorElements<T>;
      if constexpr (Aligned) {
        octet.vectors[i] = isa::load<Words<4>>(first < length ? row + own : isa::zeros());
      } else {
        octet.vectors[i] = gather_vector(row, stride, own, length);
      }
    }
    return octet;
  }

  WF_DEVICE static Octet rounded(const float (&values)[8]) {
    Octet octet;
    WF_UNROLL
    for (int i = 0; i < 4 * kVectors; ++i) {
      if constexpr (sizeof(T) == 4) {
        octet.vectors[i / 4][i % 4] = bit_cast<uint32_t>(values[i]);
      } else {
        octet.vectors[0][i] = isa::round_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return octet;
  }

  WF_DEVICE float operator[](int i) const {
    return element_of<T>(vectors[i / kVectorElements<T>], i % kVectorElements<T>);
  }
};

}  // namespace wavefit
