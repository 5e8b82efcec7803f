#include "backends/cpu/plain_tiles.h"

#include <algorithm>

#include "backends/cpu/access.h"
#include "formats/packed_reader.h"

namespace wavefit::cpu {
namespace {

void decode_bnb(const Weight4bit& weight, int64_t first, int count, float* out) {
  const Codebook& book = codebook(weight.code);
  const int64_t end = min(first + count, weight.count);
  for (int64_t i = first; i < end;) {
    const int64_t block = i >> weight.block_shift;
    const float scale = block_scale(weight, block);
    for (const int64_t stop = min((block + 1) << weight.block_shift, end); i < stop; ++i)
      *out++ =
          book.values[weight.packed[i / 2] >> nibble_shift(static_cast<int>(i % 2)) & 15] * scale;
  }
}

void decode_packed(const WeightTile& tile, int index, int count, float* out) {
  const PackedRow<Access> row(*tile.packed, tile.origin * kTileRows + index);
  const PackedFormat& format = tile.packed->format;
  for (int first = 0; first < count; first += packed::kOctet) {
    const int column = tile.column + first;
    float values[packed::kOctet];
    if (is_integer(format.code)) {
      row.octet(values, column);
    } else {
      const float scale = scale_value<Access>(row.scale_bits(column), format.scale_type);
      for (int i = 0; i < packed::kOctet; ++i) values[i] = e2m1_value(row.code(column + i)) * scale;
    }
    std::ranges::copy(values, out + first);
  }
}

void dequantize(const WeightTile& tile, TileScratch& scratch) {
  for (int row = 0; row < kTileRows; ++row) {
    float* out = scratch.values[row];
    const int count = row < tile.rows ? tile.columns : 0;
    if (tile.packed != nullptr) {
      decode_packed(tile, row, count, out);
    } else {
      decode_bnb(*tile.bnb, tile.first_element(row), count, out);
    }
    std::fill(out + count, out + tile.padded_columns(), 0.0F);
  }
}

void multiply_rows(const WeightTile& tile, const TileProduct& product, TileScratch& scratch) {
  dequantize(tile, scratch);
  for (int row = 0; row < tile.rows; row += kDotRows) {
    DotOperands dot = {{},
                       product.activations,
                       product.activation_pitch,
                       product.tokens,
                       tile.padded_columns(),
                       product.sums + row,
                       product.sum_pitch};
    for (int r = 0; r < kDotRows; ++r) dot.weights[r] = scratch.values[row + r];
    inner_loops().dot(dot);
  }
}

void multiply_columns(const WeightTile& tile, const TileProduct& product, TileScratch& scratch) {
  dequantize(tile, scratch);
  for (int token = 0; token < product.tokens; ++token) {
    const float* activations = product.activations + token * product.activation_pitch;
    for (int column = 0; column < tile.columns; column += kDotMultiple) {
      float sums[kDotMultiple] = {};
      for (int row = 0; row < tile.rows; ++row) {
        for (int i = 0; i < kDotMultiple; ++i)
          sums[i] += scratch.values[row][column + i] * activations[row];
      }
      for (int i = 0; i < kDotMultiple; ++i)
        product.sums[token * product.sum_pitch + column + i] += sums[i];
    }
  }
}

void keep_order(float* /*values*/, int64_t /*count*/) {}

}  // namespace

TileLoops plain_tile_loops() {
  return {dequantize, multiply_rows, multiply_columns, keep_order, keep_order};
}

}  // namespace wavefit::cpu
