// Loads packed weights at any alignment, and decodes them to fp32 a nibble at a time.
#pragma once

#include "formats/bnb4.h"
#include "isa/isa.h"

namespace wavefit {

// The slow way to load a word: its first `bytes`, then zeros.
WF_DEVICE uint32_t gather_word(const uint8_t* source, int bytes) {
  uint32_t word = 0;
  WF_UNROLL
  for (int i = 0; i < 4; ++i) {
    word |= uint32_t{isa::load_if<uint8_t>(i < bytes, source + i)} << (8 * i);
  }
  return word;
}

class NibbleTable {
 public:
  // The whole workgroup calls this, and passes a barrier before it decodes.
  WF_DEVICE NibbleTable(const Codebook& codebook, int address)
      : NibbleTable(address, bit_cast<uint32_t>(codebook.values[isa::thread_x() % 16])) {}

  // The same, for a table whose values are rounded to T.
  template <class T>
  WF_DEVICE static NibbleTable rounded(const Codebook& codebook, int address) {
    return NibbleTable(address, isa::round_pair<T>(codebook.values[isa::thread_x() % 16], 0.0F));
  }

  // Element i of a word of packed bytes.
  [[nodiscard]] WF_DEVICE float decode(uint32_t word, int i) const {
    return bit_cast<float>(entry(word, i));
  }

  // Elements i and i + 1, from a rounded table.
  [[nodiscard]] WF_DEVICE uint32_t decode_pair(uint32_t word, int i) const {
    return entry(word, i) | entry(word, i + 1) << 16;
  }

 private:
  WF_DEVICE NibbleTable(int address, uint32_t own_entry) : address_(address) {
    if (isa::thread_x() < 16) isa::store_shared(address + 4 * isa::thread_x(), own_entry);
  }

  [[nodiscard]] WF_DEVICE uint32_t entry(uint32_t word, int i) const {
    const uint32_t nibbles = (i % 2 == 0 ? word >> 4 : word) & 0x0F0F0F0FU;
    return isa::load_shared<uint32_t>(
        static_cast<int>(isa::dot4(nibbles, 4U << (i / 2 * 8), address_)));
  }

  int address_;
};

}  // namespace wavefit
