// The part of a quantised weight that the CPU's inner loops take at a time.
#pragma once

#include <cstdint>

#include "formats/bnb4.h"
#include "formats/packed.h"

namespace wavefit::cpu {

inline constexpr int kTileRows = packed::kStripRows;
inline constexpr int kTileColumns = 1024;
inline constexpr int kTilePitch = kTileColumns + 16;  // keeps rows out of each other's cache sets

// Rows and columns are those of the stored weight. With act-order, columns are the packed ones.
struct WeightTile {
  const PackedWeight* packed;  // null for bitsandbytes' layout
  const Weight4bit* bnb;
  int64_t origin;  // the strip's index, or else the element at column 0 of the first row
  int64_t pitch;   // the weight's columns
  int rows;
  int column;  // a multiple of packed::kBlockK
  int columns;

  // The loops work on this many columns, and on kTileRows rows. The spare columns are finite if
  // their row is, so activations of zero cancel them.
  [[nodiscard]] int padded_columns() const { return round_up(columns, packed::kBlockK); }

  // Of bitsandbytes' layout.
  [[nodiscard]] int64_t first_element(int row) const { return origin + row * pitch + column; }
};

inline float block_scale(const Weight4bit& weight, int64_t block) {
  if (!weight.nested()) return static_cast<const float*>(weight.absmax)[block];
  const uint8_t index = static_cast<const uint8_t*>(weight.absmax)[block];
  return weight.nested_code[index] * weight.nested_absmax[block >> kNestedShift] +
         *weight.nested_offset;
}

// One thread's working memory for a tile.
struct alignas(64) TileScratch {
  static constexpr int kBnbScalePitch = kTileColumns / kChunkElements + 16;

  float values[kTileRows][kTilePitch];
  float scales[kTileRows * kTileColumns / 16];
  float zeros[kTileRows * kTileColumns / 32];

  // For bitsandbytes' layout.
  const uint8_t* codes[kTileRows];
  int leads[kTileRows];  // how far into a chunk each row starts
  uint8_t last_bytes[kTileRows][kTileColumns / 2 + kChunkBytes];  // of rows at the weight's end
};

// Some tokens' activations, and the sums that their products with a tile are added to.
struct TileProduct {
  const float* activations;
  int64_t activation_pitch;
  int tokens;
  float* sums;
  int sum_pitch;
};

}  // namespace wavefit::cpu
