// Loads packed weights at any alignment, and decodes them to fp32 a nibble at a time.
#pragma once

#include "isa/isa.h"
#include "layout/four_bit.h"

namespace wavefit {

// The slow way to load a word: its first `bytes`, then zeros.
WF_DEVICE uint32_t gather_word(const uint8_t* source, int bytes) {
  uint32_t word = 0;
  WF_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (i < bytes) word |= uint32_t{isa::load<uint8_t>(source + i)} << (8 * i);
  }
  return word;
}

class NibbleTable {
 public:
  // The whole workgroup calls this, and passes a barrier before it decodes.
  WF_DEVICE NibbleTable(const Codebook& codebook, int address) : address_(address) {
    const int thread = isa::thread_x();
    if (thread < 16) isa::store_shared(address + 4 * thread, codebook.values[thread]);
  }

  // Element i of a word of packed bytes.
  [[nodiscard]] WF_DEVICE float decode(uint32_t word, int i) const {
    const uint32_t nibbles = (i % 2 == 0 ? word >> 4 : word) & 0x0F0F0F0FU;
    return isa::load_shared<float>(
        static_cast<int>(isa::dot4(nibbles, 4U << (i / 2 * 8), address_)));
  }

 private:
  int address_;
};

}  // namespace wavefit
