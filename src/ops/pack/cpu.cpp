#include "ops/pack/cpu.h"

#include <algorithm>

#include "backends/cpu/access.h"
#include "backends/cpu/inner_loops.h"
#include "backends/cpu/threads.h"

namespace wavefit::cpu {
namespace {

using BlockCodes = uint8_t[packed::kBlockK];

// One row's codes from packed column `first` on. Their high bits may hold anything.
void read_block(const PackCodes& task, int batch, int row, int first, uint8_t* __restrict codes) {
  const SourceRow<Access> from(task.source, task.to, batch, row);
  const int count = min(task.to.columns - first, packed::kBlockK);
  if (task.source.whole.data != nullptr) {
    for (int i = 0; i < count; ++i) codes[i] = from.code(first + i);
    return;
  }
  const PlainWeight& plain = task.source.plain;
  const uint8_t* bytes = plain.codes.at<uint8_t>(batch, row, 0);
  const int64_t stride = plain.codes.column_stride;
  const int shift = plain.nibbles ? 1 : 0;
  const auto code = [&](int column) {
    return bytes[(column >> shift) * stride] >> (column & shift) * 4;
  };
  if (task.to.format.has_order) {
    const int32_t* order = task.to.order(batch) + first;
    for (int i = 0; i < count; ++i) codes[i] = code(order[i]);
  } else if (stride != 1 || count < packed::kBlockK) {
    for (int i = 0; i < count; ++i) codes[i] = code(first + i);
  } else if (plain.nibbles) {
    bytes += first / 2;
    for (int i = 0; i < packed::kBlockK / 2; ++i) {
      codes[2 * i] = bytes[i];
      codes[2 * i + 1] = bytes[i] >> 4;
    }
  } else {
    std::copy_n(bytes + first, packed::kBlockK, codes);
  }
}

// Field f of element i of a cell's row is its column 32 f + i.
template <int Bits>
void write_block(const BlockCodes& codes, uint8_t* cell_row) {
  constexpr int kFields = 16 / Bits;
  for (int first = 0; first < packed::kBlockK;
       first += 32 * kFields, cell_row += packed::kCellBytes) {
    uint16_t elements[32] = {};
    for (int field = 0; field < kFields; ++field) {
      for (int i = 0; i < 32; ++i)
        elements[i] |= (codes[first + 32 * field + i] & ((1 << Bits) - 1)) << field * Bits;
    }
    Access::store(cell_row, elements);
  }
}

void run_items(const PackCodes& task, int64_t strip, int first) {
  for (int item = first; item < task.width(); ++item) task.run<Access>(strip, item);
}

void pack_strip(const PackCodes& task, int64_t strip) {
  const PackedWeight& to = task.to;
  const auto batch = static_cast<int>(strip / to.strips);
  const int first_row = static_cast<int>(strip % to.strips) * packed::kStripRows;
  const int block_bytes = to.format.block_cells() * packed::kCellBytes;
  for (int block = 0; block < to.blocks; ++block) {
    for (int row = 0; row < packed::kStripRows; ++row) {
      BlockCodes codes = {};
      if (first_row + row < to.rows)
        read_block(task, batch, first_row + row, block * packed::kBlockK, codes);
      uint8_t* cell_row = to.strip(strip) + block * block_bytes + row * packed::kCellRowBytes;
      (to.format.bits() == 4 ? write_block<4> : write_block<8>)(codes, cell_row);
    }
  }
  run_items(task, strip, to.records / packed::kUnitBytes);
}

// Rounds one row of a tile into the result.
void store_row(const DequantizePacked& task, const WeightTile& tile, int batch, int row,
               float* values) {
  const PackedWeight& weight = task.from;
  if (weight.format.has_global_scales()) {
    const float global_scale = PackedRow<Access>(weight, batch, row).global_scale();
    for (int i = 0; i < tile.columns; ++i) values[i] *= global_scale;
  }
  with_type(task.type, [&]<class T>(T) {
    T* out = static_cast<T*>(task.out) + (int64_t{batch} * weight.rows + row) * weight.columns;
    if (!weight.format.has_order)
      return inner_loops().narrow(values, task.type, tile.columns, out + tile.column);
    T rounded[kTileColumns];
    inner_loops().narrow(values, task.type, tile.columns, rounded);
    const int32_t* order = weight.order(batch) + tile.column;
    for (int i = 0; i < tile.columns; ++i)
      out[column_at<Access>(order, i, weight.columns)] = rounded[i];
  });
}

}  // namespace

void pack_codes(const PackCodes& task) {
  // A batch's first strip goes item by item, which also writes the order that the others read.
  const int strips = task.to.strips;
  if (strips == 0) return;
  run_tasks(task.to.batches, [&](int64_t batch) { run_items(task, batch * strips, 0); });
  run_tasks(task.count(), [&](int64_t strip) {
    if (strip % strips != 0) pack_strip(task, strip);
  });
}

void dequantize_packed(const DequantizePacked& task) {
  const PackedWeight& weight = task.from;
  const int strips = ceil_div(weight.rows, kTileRows);
  auto* const scratch = scratch_for_threads<TileScratch>();
  run_tasks_by_thread(int64_t{weight.batches} * strips, [&](int64_t index, int thread) {
    const auto batch = static_cast<int>(index / strips);
    const auto strip = static_cast<int>(index % strips);
    for (int column = 0; column < weight.columns; column += kTileColumns) {
      const WeightTile tile = {.packed = &weight,
                               .bnb = nullptr,
                               .origin = int64_t{batch} * weight.strips + strip,
                               .pitch = weight.columns,
                               .rows = min(weight.rows - strip * kTileRows, kTileRows),
                               .column = column,
                               .columns = min(weight.columns - column, kTileColumns)};
      inner_loops().tiles.dequantize(tile, scratch[thread]);
      for (int row = 0; row < tile.rows; ++row)
        store_row(task, tile, batch, strip * kTileRows + row, scratch[thread].values[row]);
    }
  });
}

}  // namespace wavefit::cpu
