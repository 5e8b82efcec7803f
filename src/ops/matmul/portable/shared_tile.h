// Where a tile's 16-byte vectors lie in shared memory. docs/lds-layouts.md explains the two ways.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace wavefit {

// A run is a row of the tile that is contiguous in global memory.
struct VectorPlace {
  int run;
  int vector;
};

WF_HOST_DEVICE constexpr unsigned exchange_bits(unsigned value, int one, int other) {
  const unsigned differ = (value >> one ^ value >> other) & 1U;
  return value ^ differ << one ^ differ << other;
}

// Vectors fill numbered slots, and the lanes of a wave copy into consecutive ones.
struct SharedTile {
  static constexpr unsigned kChunkSlots = 64;  // what one direct-to-LDS copy writes
  static constexpr unsigned kSpread = 16;      // neighbouring runs that go to different chunks

  int runs;
  int vectors;  // in a run

  // A padded tile has this many bytes after each chunk. If it is also reordered, two bits of a
  // run's number change places, and then neighbouring runs go to different chunks.
  int padding = 0;
  bool reordered = false;
  int exchanged_bit = 0;
  int exchanged_with = 0;

  // In a swizzled tile, bit i of a run's number flips the bits of a vector's number that
  // hexadecimal digit i has.
  uint32_t flips = 0;

  [[nodiscard]] WF_HOST_DEVICE constexpr int slots() const { return runs * vectors; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int bytes() const { return slot_offset(slots()); }

  [[nodiscard]] WF_HOST_DEVICE constexpr int slot_offset(unsigned slot) const {
    return static_cast<int>(16 * slot + slot / kChunkSlots * padding);
  }

  // Of a byte of a run.
  [[nodiscard]] WF_HOST_DEVICE constexpr int offset(unsigned run, unsigned byte) const {
    const unsigned vector = byte / 16 ^ flipped(run);
    if (reordered) {
      run = exchange_bits(run, exchanged_bit, exchanged_with);
      run = transposed_in_blocks(run, kChunkSlots / vectors, kSpread);
    }
    return slot_offset(run * vectors + vector) + static_cast<int>(byte % 16);
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr VectorPlace place_in(unsigned slot) const {
    unsigned run = slot / vectors;
    if (reordered) {
      run = transposed_in_blocks(run, kSpread, kChunkSlots / vectors);
      run = exchange_bits(run, exchanged_bit, exchanged_with);
    }
    return {static_cast<int>(run), static_cast<int>(slot % vectors ^ flipped(run))};
  }

  // Counts `width` vectors of each run in turn, and then the next so many of each.
  [[nodiscard]] WF_HOST_DEVICE constexpr VectorPlace place_down_runs(unsigned index,
                                                                     unsigned width) const {
    return {static_cast<int>(index / width % runs),
            static_cast<int>(index / (width * runs) * width + index % width)};
  }

  // The offset of a sum of two places that share no bits, from their own offsets. With padding it
  // is a plain sum, so a constant goes into the instruction and needs no register.
  [[nodiscard]] WF_HOST_DEVICE constexpr int combine(int offset, int constant) const {
    int swizzled = 0;
    WF_UNROLL
    for (int bit = 0; bit < 8; ++bit) swizzled |= 16 * (flips >> 4 * bit & 15);
    return (offset ^ (constant & swizzled)) + (constant & ~swizzled);
  }

 private:
  [[nodiscard]] WF_HOST_DEVICE constexpr unsigned flipped(unsigned run) const {
    unsigned bits = 0;
    WF_UNROLL
    for (int bit = 0; bit < 8; ++bit) bits ^= (run >> bit & 1) * (flips >> 4 * bit & 15);
    return bits;
  }

  WF_HOST_DEVICE static constexpr unsigned transposed_in_blocks(unsigned index, unsigned height,
                                                                unsigned width) {
    const unsigned block = height * width;
    return index / block * block + index % width * height + index % block / width;
  }
};

}  // namespace wavefit
