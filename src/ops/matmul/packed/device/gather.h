#pragma once

#include "formats/packed_reader.h"
#include "ops/common/device/access.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/packed/config.h"

namespace wavefit {

// A thread takes four columns. The grid strides along y over the tokens of all batches.
struct GatherColumns {
  using Params = GatherParams;
  static constexpr int kMaxThreads = kStridingThreads;
  static constexpr int kMinResident = 4;

  WF_DEVICE static void run(const Params& params) {
    isa::pdl_launch_dependents();
    isa::pdl_wait();
    const int column = (isa::workgroup_x() * kMaxThreads + isa::thread_x()) * kFloat4Size;
    if (column >= params.padded_columns) return;
    GemmTile tile = {};
    tile.row = isa::workgroup_y();
    WF_NO_UNROLL
    for (;; tile.row += isa::grid_y()) {
      const Params& p = isa::reread(params);
      if (tile.row >= p.tokens) {
        tile.batch += static_cast<int>(static_cast<unsigned>(tile.row) / p.tokens);
        tile.row = static_cast<int>(static_cast<unsigned>(tile.row) % p.tokens);
        if (tile.batch >= p.batches) return;
      }
      gather(p, tile, column);
    }
  }

 private:
  // The count of groups for a token that lies past the last.
  WF_DEVICE static int group_of(const Params& p, int token) {
    int low = 0;
    WF_NO_UNROLL
    for (int high = p.groups; low < high;) {
      const int middle = (low + high) / 2;
      if (isa::load<int32_t>(p.ends + middle) > token) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  WF_DEVICE static void gather(const Params& p, GemmTile tile, int column) {
    const int group = p.ends == nullptr ? tile.batch : group_of(p, tile.row);
    const int64_t first = int64_t{min(group, p.groups - 1)} * p.columns;
    const TileView from = tile_view(p.from, p.from_type, tile, true);
    Float4 values[1];
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; ++i) {
      int source = min(column + i, p.columns - 1);
      if (p.order != nullptr) source = column_at<DeviceAccess>(p.order + first, source, p.columns);
      const float value = from.type == FloatType::kFp32
                              ? isa::load<float>(from.at(0, source))
                              : epilogue::widen(isa::load<uint16_t>(from.at(0, source)), from.type);
      values[0][i] = column + i < p.columns ? value : 0.0F;
    }
    OutputTile output = {.out = tile_view(p.to, p.to_type, tile, true),
                         .bias = {},
                         .outer = 1,
                         .inner = p.padded_columns,
                         .row_major = true,
                         .epilogue = p.epilogue};
    tile.batch = group;
    if (p.bias.data != nullptr && group < p.groups)
      output.bias = tile_view(p.bias, p.bias_type, tile, true);
    finish_vectors<true>(values, output, {0, column, 0});
  }
};

}  // namespace wavefit
