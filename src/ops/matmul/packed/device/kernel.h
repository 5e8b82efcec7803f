// The small-M GEMM for a packed weight. A `Loop` multiplies a warp's share, at its own pace. This
// finds the tile, adds the slices and stores the result.
#pragma once

#include <initializer_list>

#include "ops/common/device/activation.h"
#include "ops/common/prefetch.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/common/device/group_scheduler.h"
#include "ops/matmul/packed/config.h"

namespace wavefit {

// What one warp multiplies.
struct PackedWork {
  const PackedWeight* weights[StripTile::kStrips];
  const Weight4bit* coded[StripTile::kStrips];
  int strips[StripTile::kStrips];  // among those of all batches
  int batch;
  int first_token;
  int tokens;
  int first_block;
  int end_block;
  int pair_strips;  // from one pair of strips to the next. 0 repeats the first, if that is the last
  // If so, shared memory has a word for each token from `token_rows` on, with its row in 16 bits.
  bool is_routed = false;
  int token_rows = 0;

  // Of mma_b.
  [[nodiscard]] WF_DEVICE int token_row(int token) const {
    return is_routed ? isa::load_shared<uint16_t>(token_rows + 4 * token) : first_token + token;
  }

  [[nodiscard]] WF_DEVICE PackedWork pair(int index) const {
    PackedWork other = *this;
    WF_UNROLL
    for (int& strip : other.strips) strip += index * pair_strips;
    return other;
  }

  [[nodiscard]] WF_DEVICE const uint8_t* strip(int index) const {
    return weights[index]->strip(strips[index]);
  }
};

// What the loops share in which each warp works alone.
template <int Tokens>
struct WarpLoop {
  static constexpr int kTokens = Tokens;
  static constexpr int kPairs = 1;
  static constexpr int kLanes = kWarpSize;
  static constexpr int kMaxThreads = StripTile::max_warps(Tokens) * kWarpSize;
  static constexpr int kTokenBytes = StripTile::kTokenBytes;
  static constexpr bool kHasBarriers = false;  // or else it is run even where there are no rows

  // The first whose sums a thread of the slices adds.
  WF_DEVICE static int token_of(int thread) { return thread / (StripTile::kRows / kFloat4Size); }
};

// Leaves a strip's mma.sync accumulators in a warp's memory. `factors` are for rows r and r + 8.
template <int TokenTiles>
WF_DEVICE void store_strip(const Vector<float, 4> (&acc)[TokenTiles],
                           const Vector<float, 2>& factors, int strip, unsigned lane, int memory) {
  const int own = memory + lane % 4 * 2 * StripTile::kTokenBytes + lane / 4 * 4;
  WF_UNROLL
  for (int t = 0; t < TokenTiles; ++t) {
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      isa::store_shared(
          own + (8 * t + i % 2) * StripTile::kTokenBytes + 4 * (16 * strip + i / 2 * 8),
          acc[t][i] * factors[i / 2]);
    }
  }
}

template <class Loop>
class PackedGemm {
 public:
  using Params = PackedParams;
  static constexpr int kMaxThreads = Loop::kMaxThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& params) {
    const Params& p = isa::reread(params);
    isa::pdl_launch_dependents();
    const int x = isa::workgroup_x();
    int index = (x >= p.parts[1].first_tile ? 1 : 0) + (x >= p.parts[2].first_tile ? 1 : 0);
    const PackedPart& part = p.parts[index];
    GemmTile tile = {};
    if (!(p.matmul.ragged == Ragged::kNone ? find_dense(p, tile) : find_expert(p, tile))) return;

    int pair_rows = p.gated ? packed::kStripRows : StripTile::kRows;
    tile.row = (x - part.first_tile) * p.schedule.tile_m +
               uniform(isa::thread_z()) * Loop::kPairs * pair_rows;
    int rows_left = part.weight.rows - tile.row;
    tile.rows = min(rows_left, pair_rows);
    const bool idle = Loop::kHasBarriers && tile.rows <= 0;
    const int strip = tile.batch * part.weight.strips + (idle ? 0 : tile.row / packed::kStripRows);
    const PackedPart& second = p.parts[p.gated ? 1 : index];
    const PackedWork work = {
        .weights = {&part.weight, &second.weight},
        .coded = {&part.coded, &second.coded},
        .strips = {strip, p.gated ? strip : strip + 1},
        .batch = tile.batch,
        .first_token = tile.column,
        .tokens = tile.columns,
        .first_block = uniform(isa::thread_y()),
        .end_block = tile.biased && !idle ? part.weight.blocks : 0,
        .pair_strips = rows_left > pair_rows ? pair_rows / packed::kStripRows : 0};
    const int row_warp = Loop::kHasBarriers ? uniform(isa::thread_z()) : isa::thread_z();
    const int slice = Loop::kHasBarriers ? work.first_block : isa::thread_y();
    int accumulators = isa::shared_base() + row_warp * p.slices * p.warp_bytes;
    // Vector registers hold these meanwhile, since the loop needs all of AMD's scalar ones.
    if constexpr (Loop::kPairs > 1) {
      for (int* field : {&tile.row, &tile.rows, &tile.column, &tile.columns, &tile.batch,
                         &rows_left, &index, &pair_rows, &accumulators})
        *field = isa::opaque(*field);
    }
    if (Loop::kHasBarriers || tile.rows > 0)
      Loop::run(p, work, accumulators + slice * p.warp_bytes);
    isa::pdl_wait();
    isa::barrier();
    WF_NO_UNROLL
    for (int pair = 0; pair < Loop::kPairs && tile.rows > 0; ++pair) {
      finish(isa::reread(p), index, tile, accumulators + pair * Loop::kTokens * Loop::kTokenBytes);
      tile.row += pair_rows;
      tile.rows = min(rows_left - pair_rows, pair_rows);
    }
  }

 private:
  WF_DEVICE static int uniform(int value) {
    return Loop::kLanes > kWarpSize ? isa::wave_uniform(value) : isa::uniform(value);
  }

  WF_DEVICE static bool find_dense(const Params& p, GemmTile& tile) {
    int token_tile = isa::workgroup_y();
    if (p.matmul.batches > 1) {
      tile.batch = static_cast<int>(static_cast<unsigned>(token_tile) / p.schedule.tiles_n);
      token_tile -= tile.batch * p.schedule.tiles_n;
    }
    tile.column = token_tile * Loop::kTokens;
    tile.columns = min(p.matmul.n - tile.column, Loop::kTokens);
    tile.biased = true;
    return true;
  }

  // The experts' tiles of tokens form one sequence, which the grid may be longer than.
  WF_DEVICE static bool find_expert(const Params& p, GemmTile& tile) {
    isa::pdl_wait();
    if (has_bad_offsets(p.matmul)) {
      fill_with_nan(p.matmul, isa::thread_index(), isa::thread_count());
      return false;
    }
    const int first = isa::workgroup_y() * p.schedule.tiles_m;
    Group group;
    if (!GroupScheduler().find(p, first, group)) return false;
    const GemmTile found = group.tile(first, 1);
    // AMD's compiler then keeps them in scalar registers.
    const auto same = [](int field) { return Loop::kHasBarriers ? uniform(field) : field; };
    tile.batch = same(found.batch);
    tile.column = same(found.column);
    tile.columns = same(found.columns);
    tile.biased = same(found.biased ? 1 : 0) != 0;
    return true;
  }

  WF_DEVICE static Float4 add_slices(const Params& p, int address) {
    Float4 sum = {};
    WF_UNROLL_BY(4)
    for (int slice = 0; slice < p.slices; ++slice) {
      const auto partial = isa::load_shared<Float4>(address + slice * p.warp_bytes);
      WF_UNROLL
      for (int i = 0; i < kFloat4Size; ++i) sum[i] += partial[i];
    }
    return sum;
  }

  WF_DEVICE static TileView bias_of(const PackedPart& part, const GemmTile& tile) {
    if (part.bias.data == nullptr || !tile.biased) return {};
    return tile_view(part.bias, part.bias_type, tile, false);
  }

  // The slices' threads each take four rows of a token at a time.
  WF_DEVICE static void finish(const Params& p, int index, const GemmTile& tile, int accumulators) {
    constexpr int kQuads = StripTile::kRows / kFloat4Size;
    const int thread = isa::thread_y() * Loop::kLanes + isa::thread_x();
    const int row = thread % kQuads * kFloat4Size;
    if (Loop::token_of(thread) >= tile.columns || row >= tile.rows) return;
    OutputTile output = {.out = tile_view(p.parts[index].out, p.matmul.out_type, tile, false),
                         .bias = bias_of(p.parts[index], tile),
                         .outer = tile.columns,
                         .inner = tile.rows,
                         .row_major = false,
                         .epilogue = p.matmul.epilogue};
    if (p.gated) output.bias = {};
    WF_NO_UNROLL
    for (int token = Loop::token_of(thread); token < tile.columns;
         token += p.slices * Loop::kLanes / kQuads) {
      const int address = accumulators + token * Loop::kTokenBytes + 4 * row;
      const epilogue::VectorCoords coords = {token, row, 0};
      Float4 values[1] = {add_slices(p, address)};
      if (p.gated) {
        Float4 up[1] = {add_slices(p, address + 4 * packed::kStripRows)};
        const auto add_bias = [&](Float4(&sums)[1], const TileView& bias) {
          if (bias.data != nullptr) epilogue::add<true>(sums, output, bias, coords);
        };
        add_bias(values, bias_of(isa::reread(p).parts[0], tile));
        add_bias(up, bias_of(isa::reread(p).parts[1], tile));
        WF_UNROLL
        for (int i = 0; i < kFloat4Size; ++i) values[0][i] = swiglu(values[0][i], up[0][i]);
      }
      finish_vectors<true>(values, output, coords);
    }
  }
};

}  // namespace wavefit
