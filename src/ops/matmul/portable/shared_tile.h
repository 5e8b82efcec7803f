// Where a tile's 16-byte vectors lie in shared memory, padded or swizzled (docs/dev/portable.md).
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace wavefit {

// A row here is contiguous in global memory: along K if K-major, and along M or N if MN-major.
struct SharedCoords {
  int row;
  int vector;
};

WF_HOST_DEVICE constexpr unsigned exchange_bits(unsigned value, int one, int other) {
  const unsigned differ = (value >> one ^ value >> other) & 1U;
  return value ^ differ << one ^ differ << other;
}

// Vectors fill numbered slots, and the lanes of a wave copy into consecutive ones.
struct SharedTile {
  static constexpr unsigned kChunkSlots = 64;  // what one direct-to-LDS copy writes
  static constexpr unsigned kSpread = 16;      // adjacent rows that go to different chunks

  int rows;
  int vectors;  // in a row

  // A padded tile has this many bytes after each chunk. If it is also reordered, two bits of a
  // row's number are exchanged, and then adjacent rows go to different chunks.
  int padding = 0;
  bool reordered = false;
  int exchanged_bit = 0;
  int exchanged_with = 0;

  // If bit i of a row's number is set, hexadecimal digit i is XORed into its vectors' numbers.
  uint32_t swizzle = 0;

  [[nodiscard]] WF_HOST_DEVICE constexpr int slots() const { return rows * vectors; }
  [[nodiscard]] WF_HOST_DEVICE constexpr int bytes() const { return slot_offset(slots()); }

  [[nodiscard]] WF_HOST_DEVICE constexpr int slot_offset(unsigned slot) const {
    return static_cast<int>(16 * slot + slot / kChunkSlots * padding);
  }

  // Of a byte of a row.
  [[nodiscard]] WF_HOST_DEVICE constexpr int offset(unsigned row, unsigned byte) const {
    const unsigned vector = byte / 16 ^ swizzle_of(row);
    if (reordered) {
      row = exchange_bits(row, exchanged_bit, exchanged_with);
      row = transposed_in_blocks(row, kChunkSlots / vectors, kSpread);
    }
    return slot_offset(row * vectors + vector) + static_cast<int>(byte % 16);
  }

  [[nodiscard]] WF_HOST_DEVICE constexpr SharedCoords slot_coords(unsigned slot) const {
    unsigned row = slot / vectors;
    if (reordered) {
      row = transposed_in_blocks(row, kSpread, kChunkSlots / vectors);
      row = exchange_bits(row, exchanged_bit, exchanged_with);
    }
    return {static_cast<int>(row), static_cast<int>(slot % vectors ^ swizzle_of(row))};
  }

  // Counts `width` vectors of each row in turn, and then the next `width` of each.
  [[nodiscard]] WF_HOST_DEVICE constexpr SharedCoords coords_down_rows(unsigned index,
                                                                       unsigned width) const {
    return {static_cast<int>(index / width % rows),
            static_cast<int>(index / (width * rows) * width + index % width)};
  }

  // Adds the offsets of two coordinates that share no bits. With padding this is a plain sum, so a
  // constant becomes an immediate and needs no register.
  [[nodiscard]] WF_HOST_DEVICE constexpr int combine(int offset, int constant) const {
    int swizzled = 0;
    WF_UNROLL
    for (int bit = 0; bit < 8; ++bit) swizzled |= 16 * (swizzle >> 4 * bit & 15);
    return (offset ^ (constant & swizzled)) + (constant & ~swizzled);
  }

 private:
  [[nodiscard]] WF_HOST_DEVICE constexpr unsigned swizzle_of(unsigned row) const {
    unsigned bits = 0;
    WF_UNROLL
    for (int bit = 0; bit < 8; ++bit) bits ^= (row >> bit & 1) * (swizzle >> 4 * bit & 15);
    return bits;
  }

  WF_HOST_DEVICE static constexpr unsigned transposed_in_blocks(unsigned index, unsigned height,
                                                                unsigned width) {
    const unsigned block = height * width;
    return index / block * block + index % width * height + index % block / width;
  }
};

}  // namespace wavefit
