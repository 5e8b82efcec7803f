// Permutes in blocks that stay in the cache.
#include <cstring>

#include "backends/cpu/threads.h"
#include "ops/common/cpu_regions.h"
#include "ops/transpose/launch.h"

namespace wavefit::cpu {
namespace {

constexpr int64_t kBlockElements = 4096;

// A block spans the output's innermost axis, and the other axis that is densest in the input.
struct Block {
  const uint8_t* in;
  uint8_t* out;
  Permutation::Axis rows;
  Permutation::Axis columns;
};

template <int64_t Bytes>
void move_elements(const Block& block) {
  for (int64_t c = 0; c < block.columns.size; ++c) {
    const uint8_t* from = block.in + c * block.columns.in_stride * Bytes;
    uint8_t* to = block.out + c * block.columns.out_stride * Bytes;
    if (block.rows.in_stride == 1) {
      std::memcpy(to, from, block.rows.size * Bytes);
      continue;
    }
    const int64_t step = block.rows.in_stride * Bytes;
    for (int64_t r = 0, rows = block.rows.size; r < rows; ++r)
      std::memcpy(to + r * Bytes, from + r * step, Bytes);
  }
}

// Two rows of two nibbles at a time. The columns are contiguous in the input.
void move_nibbles(const Block& block, bool high_first) {
  for (int64_t c = 0; c < block.columns.size; ++c) {
    const int shift = (c % 2 == 0) == high_first ? 4 : 0;
    const auto nibble = [&](int64_t r) {
      return block.in[r * block.rows.in_stride / 2 + c / 2] >> shift & 15;
    };
    for (int64_t r = 0; r < block.rows.size; r += 2) {
      block.out[(c * block.columns.out_stride + r) / 2] =
          high_first ? nibble(r) << 4 | nibble(r + 1) : nibble(r + 1) << 4 | nibble(r);
    }
  }
}

int densest_outer_axis(const Permutation& permutation) {
  if (const int contiguous = permutation.axis_with_in_stride(1); contiguous > 0) return contiguous;
  return permutation.rank > 1 ? 1 : -1;
}

}  // namespace

void transpose(const Permutation& permutation, const TransposeOperands& operands) {
  if (permutation.count() == 0) return;
  const int column_axis = densest_outer_axis(permutation);
  const int64_t block_columns = column_axis < 0 ? 1 : min(permutation.axes[column_axis].size, 64);
  const int64_t block_rows = min(permutation.axes[0].size, kBlockElements / block_columns / 2 * 2);
  const auto extent = [&](int axis) -> int64_t {
    if (axis == 0) return block_rows;
    return axis == column_axis ? max(block_columns, kBlockElements / block_rows / 2 * 2) : 1;
  };
  int64_t blocks = 1;
  for (int axis = 0; axis < permutation.rank; ++axis)
    blocks *= ceil_div(permutation.axes[axis].size, extent(axis));

  run_tasks(blocks, [&](int64_t index) {
    Block block = {operands.in, operands.out, {}, {1, 0, 0}};
    for (int axis = 0; axis < permutation.rank; ++axis) {
      Permutation::Axis part = permutation.axes[axis];
      const int64_t count = ceil_div(part.size, extent(axis));
      const int64_t first = index % count * extent(axis);
      index /= count;
      block.in += permutation.bytes(first * part.in_stride);
      block.out += permutation.bytes(first * part.out_stride);
      part.size = min(part.size - first, extent(axis));
      if (axis == 0) block.rows = part;
      if (axis == column_axis) block.columns = part;
    }
    switch (permutation.bits) {
      case 4: return move_nibbles(block, operands.high_nibble_first);
      case 8: return move_elements<1>(block);
      case 16: return move_elements<2>(block);
      case 32: return move_elements<4>(block);
      case 64: return move_elements<8>(block);
      default: return move_elements<16>(block);
    }
  });
}

void cast_transpose(const CastTransposeOperands& operands) {
  const FloatMatrices& x = operands.x;
  const Format8 format = format_of(x.target);
  const float scale = operands.scale_address == nullptr ? operands.scale : *operands.scale_address;
  *operands.amax = amax_of(x);
  for_each_share(x, [&](const Region& share) {
    for_each_element(x, share, [&](int64_t offset, float value) {
      operands.plain[offset] = round_to_fp8(value * scale, format);
    });
  });
  const int64_t sizes[] = {x.count, x.columns, x.rows};
  const int64_t strides[] = {x.rows * x.columns, 1, x.columns};
  transpose(simplify(sizes, strides, 8, 1, 1), {operands.plain, operands.transposed, {}, false});
}

}  // namespace wavefit::cpu
