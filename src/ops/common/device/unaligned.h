// Moves bytes that start anywhere through aligned 16-byte accesses.
#pragma once

#include "core/matrix.h"
#include "isa/isa.h"

namespace wavefit {

// The 16 bytes that start `shift` bytes into `low`, where `high` follows it.
WF_DEVICE Words<4> shift_bytes(const Words<4>& low, const Words<4>& high, unsigned shift) {
  uint32_t words[8] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  // A select between values, where one between array elements would put the array in memory.
  const auto pick = [shift](unsigned bit, uint32_t set, uint32_t clear) {
    return (shift & bit) != 0 ? set : clear;
  };
  WF_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = pick(8, words[i + 2], words[i]);
  WF_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = pick(4, words[i + 1], words[i]);
  Words<4> result;
  WF_UNROLL
  for (int i = 0; i < 4; ++i) result[i] = isa::funnel_shift(words[i], words[i + 1], shift % 4 * 8);
  return result;
}

// An aligned vector, with zeros for any bytes outside `readable`. Only a tensor's two ends have
// some.
WF_DEVICE Words<4> load_clipped(const uint8_t* address, const ByteRange& readable) {
  if (address >= readable.begin && address + 16 <= readable.end) {
    return isa::load_if<Words<4>>(true, address);
  }
  Words<4> vector = {};
  WF_NO_UNROLL
  for (const uint8_t* byte = address; byte < address + 16; ++byte) {
    const auto next = isa::load_if<uint8_t>(byte >= readable.begin && byte < readable.end, byte);
    vector = shift_bytes(vector, {{next}}, 1);
  }
  return vector;
}

// `Vectors` vectors' worth of bytes. Loading and shifting are apart, so that many loads can be in
// flight. Only a `Ragged` window may start off a vector's boundary.
template <int Vectors, bool Ragged>
class Window {
 public:
  // Bytes past the first `wanted` are unspecified. A window that is not `Checked` wants all.
  template <bool Checked>
  WF_DEVICE void load(const uint8_t* address, int wanted, const ByteRange& readable) {
    if constexpr (Checked) {
      load_inner(address, wanted, readable);
      load_ends(address, wanted, readable);
    } else {
      shift_ = Ragged ? reinterpret_cast<uintptr_t>(address) % 16 : 0;
      WF_UNROLL
      for (int i = 0; i < kLoads; ++i) vectors_[i] = isa::load<Words<4>>(address - shift_ + 16 * i);
    }
  }

  // A checked load in two parts, the first of which has no branch to hold up later loads. The
  // second sees to any vector that is not wholly `readable`.
  WF_DEVICE void load_inner(const uint8_t* address, int wanted, const ByteRange& readable) {
    shift_ = Ragged ? reinterpret_cast<uintptr_t>(address) % 16 : 0;
    WF_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const uint8_t* source = address - shift_ + 16 * i;
      vectors_[i] =
          isa::load_if<Words<4>>(needs(i, wanted) && !is_clipped(source, readable), source);
    }
  }

  WF_DEVICE void load_ends(const uint8_t* address, int wanted, const ByteRange& readable) {
    WF_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const uint8_t* source = address - shift_ + 16 * i;
      if (needs(i, wanted) && is_clipped(source, readable))
        vectors_[i] = load_clipped(source, readable);
    }
  }

  WF_DEVICE Words<4> operator[](int i) const {
    if constexpr (Ragged) {
      return shift_bytes(vectors_[i], vectors_[i + 1], shift_);
    } else {
      return vectors_[i];
    }
  }

 private:
  static constexpr int kLoads = Vectors + (Ragged ? 1 : 0);

  [[nodiscard]] WF_DEVICE bool needs(int vector, int wanted) const {
    return wanted > 0 && 16 * vector < wanted + static_cast<int>(shift_);
  }
  WF_DEVICE static bool is_clipped(const uint8_t* source, const ByteRange& readable) {
    return Ragged && (source < readable.begin || source + 16 > readable.end);
  }

  Words<4> vectors_[kLoads];
  unsigned shift_;
};

// Stores bytes [first, end) of a word or vector at an aligned address.
WF_DEVICE void store_part(uint8_t* address, uint32_t word, int first, int end) {
  if (first <= 0 && end >= 4) {
    isa::store_if(true, address, word);
    return;
  }
  WF_NO_UNROLL
  for (int i = max(first, 0); i < min(end, 4); ++i) {
    isa::store_if(true, address + i, static_cast<uint8_t>(word >> (8 * i)));
  }
}

WF_DEVICE void store_part(uint8_t* address, Words<4> vector, int first, int end) {
  if (first <= 0 && end >= 16) {
    isa::store_if(true, address, vector);
    return;
  }
  WF_NO_UNROLL
  for (int i = 0; i < min(end, 16); i += 4) {
    store_part(address + i, vector[0], first - i, end - i);
    vector = shift_bytes(vector, {}, 4);
  }
}

// Stores the first `bytes` of a vector anywhere.
WF_DEVICE void store_anywhere(uint8_t* address, const Words<4>& vector, int bytes) {
  const int lead = static_cast<int>(reinterpret_cast<uintptr_t>(address) % 16);
  store_part(address - lead, lead == 0 ? vector : shift_bytes({}, vector, 16 - lead), lead,
             lead + bytes);
  if (lead + bytes > 16) {
    store_part(address - lead + 16, shift_bytes(vector, {}, 16 - lead), 0, lead + bytes - 16);
  }
}

}  // namespace wavefit
