// Quantises and dequantises 4-bit weights, to the same bits as the GPU kernels.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/convert.h"
#include "backends/cpu/inner_loops.h"
#include "backends/cpu/threads.h"
#include "formats/bnb4_rounding.h"
#include "ops/quantize/launch.h"

namespace wavefit::cpu {
namespace {

uint32_t encode(float scaled, Code4 code, const RoundingTable& table) {
  const float key = code == Code4::kFp4 ? std::abs(scaled) : scaled;
  const int half_cell =
      key > -1.0F ? static_cast<int>((min(key, 1.0F) + 1.0F) * RoundingTable::kLastCell) : 0;
  const int cell = (half_cell + 1) / 2;
  const uint32_t* codes = key > table.thresholds[cell] ? table.codes_above : table.codes_below;
  return codes[cell] + (code == Code4::kFp4 && scaled < 0.0F ? kFp4SignBit : 0);
}

// Gives the block's exact scale.
template <class T>
float quantize_block(const Codec4Operands& operands, int64_t block) {
  const Weight4bit& weight = operands.weight;
  const int64_t first = block << weight.block_shift;
  const int count = static_cast<int>(min(weight.count - first, 1 << weight.block_shift));
  float values[kMaxBlockSize + 1];
  for (int i = 0; i < count; ++i)
    values[i] = to_float(static_cast<const T*>(operands.dense)[first + i]);
  values[count] = 0.0F;  // for an odd count's spare nibble

  const float absmax = largest_magnitude(values, count);
  const float multiplier = prepare_block(values, count, absmax);
  const Code4 code = weight.code;
  const RoundingTable& table = rounding_table(code);
  uint8_t* packed = weight.packed + first / 2;
  for (int i = 0; i < count; i += 2) {
    packed[i / 2] = encode(values[i] * multiplier, code, table) << 4 |
                    encode(values[i + 1] * multiplier, code, table);
  }
  return absmax;
}

void nest_scales(const Weight4bit& weight, const float* exact) {
  const int64_t blocks = weight.blocks();
  const int64_t finite = std::count_if(exact, exact + blocks, is_finite);
  const double sum = std::accumulate(exact, exact + blocks, 0.0, [](double total, float scale) {
    return is_finite(scale) ? total + scale : total;
  });
  const auto mean = static_cast<float>(sum / static_cast<double>(max(finite, 1)));
  const NestedCode& code = standard_nested_code();
  std::ranges::copy(code.values, weight.nested_code);
  if (finite < blocks) weight.nested_code[kNanNestedCode] = kNan;
  *weight.nested_offset = mean;

  run_tasks(ceil_div(blocks, kNestedBlocks), [&](int64_t group) {
    const int64_t first = group * kNestedBlocks;
    const int count = static_cast<int>(min(blocks - first, kNestedBlocks));
    float centred[kNestedBlocks] = {};
    for (int i = 0; i < count; ++i)
      centred[i] = is_finite(exact[first + i]) ? exact[first + i] - mean : 0.0F;
    weight.nested_absmax[group] = largest_magnitude(centred, count);
    const float multiplier = prepare_block(centred, count, weight.nested_absmax[group]);
    for (int i = 0; i < count; ++i) {
      const int nearest =
          nearest_nested_code(centred[i] * multiplier, [&](int j) { return code.values[j]; });
      static_cast<uint8_t*>(weight.absmax)[first + i] =
          finite < blocks ? nested_code_beside_nan(exact[first + i], nearest) : nearest;
    }
  });
}

}  // namespace

void quantize4(const Codec4Operands& operands, float* workspace) {
  const Weight4bit& weight = operands.weight;
  float* exact = weight.nested() ? workspace : static_cast<float*>(weight.absmax);
  with_type(operands.type, [&]<class T>(T) {
    run_tasks(weight.blocks(),
              [&](int64_t block) { exact[block] = quantize_block<T>(operands, block); });
  });
  if (weight.nested()) nest_scales(weight, exact);
}

void dequantize4(const Codec4Operands& operands) {
  // The weight is flat, so any width will do for its rows.
  const Weight4bit& weight = operands.weight;
  constexpr int kTileElements = kTileRows * kTileColumns;
  auto* const scratch = scratch_for_threads<TileScratch>();
  run_tasks_by_thread(ceil_div(weight.count, kTileElements), [&](int64_t index, int thread) {
    const int64_t origin = index * kTileElements;
    const auto count = static_cast<int>(min(weight.count - origin, kTileElements));
    const WeightTile tile = {
        nullptr, &weight, origin, kTileColumns, ceil_div(count, kTileColumns), 0, kTileColumns};
    inner_loops().tiles.dequantize(tile, scratch[thread]);
    for (int row = 0; row < tile.rows; ++row) {
      inner_loops().narrow(
          scratch[thread].values[row], operands.type, min(count - row * kTileColumns, kTileColumns),
          static_cast<char*>(operands.dense) + tile.first_element(row) * size_of(operands.type));
    }
  });
}

}  // namespace wavefit::cpu
