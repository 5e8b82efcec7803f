// How a consumer warp of hopper.h multiplies its two strips, for each layout of a 4-bit weight.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/fused/moe/hopper_params.h"
#include "ops/matmul/hopper/device/pipeline.h"
#include "ops/matmul/packed/device/mma_strips.h"

namespace wavefit::moe {

template <int Tokens>
using StripAccumulators = Vector<float, 4>[StripTile::kStrips][Tokens / 8];

struct WarpStrips {
  int expert;
  int tokens;
  int strips[StripTile::kStrips];  // among the expert's. They may lie past its last
  int warp;                        // of its warpgroup
  int lane;
};

// Tokens past the group's last are whatever the stage held, and spoil only their own columns.
WF_DEVICE int lane_tokens(int lane) {
  return ExpertStage::kTokens + PackedStageMap::vector(lane / 4, lane % 4);
}

template <class T, PackedCode Code, int Tokens>
struct PackedStages {
  static constexpr bool kHasCodebook = false;

  // Whether a K block's boxes are the last to need their cache lines.
  WF_DEVICE static bool ends_lines(int /*block*/) { return true; }

  WF_DEVICE static isa::TmaCoords box(const HopperFewTokensParams& p, int expert, int strip,
                                      int block) {
    return {0, block * (packed::kCellBytes / kBoxRowBytes),
            expert * p.parts[0].weight.strips + strip};
  }

  WF_DEVICE static void multiply(const HopperFewTokensParams& p, const WarpStrips& own,
                                 Pipeline& pipeline, StripAccumulators<Tokens>& acc) {
    const PackedWeight& weight = p.parts[0].weight;
    Strips strips(weight, own.lane);
    WF_UNROLL
    for (int s = 0; s < StripTile::kStrips; ++s) {
      strips.load_factors(s, weight, own.expert,
                          own.expert * weight.strips + min(own.strips[s], weight.strips - 1));
    }
    if (strips.has_one_group()) {
      add_blocks<1>(p, own, pipeline, strips);
    } else {
      add_blocks<Strips::kChunks>(p, own, pipeline, strips);
    }
    WF_UNROLL
    for (int s = 0; s < StripTile::kStrips; ++s) {
      const Vector<float, 2> factors = strips.row_factors(s);
      WF_UNROLL
      for (int i = 0; i < Tokens / 2; ++i)
        acc[s][i / 4][i % 4] = strips.accumulators(s)[i / 4][i % 4] * factors[i / 2 % 2];
    }
  }

 private:
  using Strips = MmaStrips<T, Code, Tokens>;

  template <int Groups>
  WF_DEVICE static void add_blocks(const HopperFewTokensParams& p, const WarpStrips& own,
                                   Pipeline& pipeline, Strips& strips) {
    typename Strips::Offsets offsets = {
        .cells = isa::opaque(own.warp * packed::kCellBytes + 16 * own.lane),
        .cell_pitch = ExpertTile::kBoxBytes,
        .records = isa::opaque(p.stage_map.records + own.warp * p.stage.record_bytes +
                               strips.offset_in_record()),
        .record_pitch = p.stage_map.record_box_bytes,
        .tokens = {}};
    const int tokens = isa::opaque(lane_tokens(own.lane));
    WF_UNROLL
    for (int t = 0; t < Tokens / 8; ++t)
      offsets.tokens[t] = tokens + 8 * t * PackedStageMap::kTokenBytes;
    WF_NO_UNROLL
    for (int left = p.parts[0].weight.blocks; left > 0; --left, pipeline.advance()) {
      pipeline.wait_until_full();
      strips.template add_block<Groups, false>(pipeline.stage(), offsets,
                                               [&] { release(pipeline.empty()); });
    }
  }
};

// NF4 and FP4, whose K and blocks are multiples of 64. ldmatrix gives a lane eight neighbours along
// K, like a packed unit. Each lane decodes the scales of one row, a K block ahead.
template <class T, int Tokens>
struct CodebookStages {
  static constexpr bool kHasCodebook = true;

  // A row of a box is half a cache line.
  WF_DEVICE static bool ends_lines(int block) { return block % 2 == 1; }

  WF_DEVICE static isa::TmaCoords box(const HopperFewTokensParams& p, int expert, int strip,
                                      int block) {
    return {block * kRowBytes, expert * p.parts[0].weight.rows + strip * packed::kStripRows};
  }

  // A producer calls this for a tile, some K blocks before its consumers come to it.
  WF_DEVICE static void prefetch_scales(const HopperFewTokensParams& p, int expert,
                                        const int (&strips)[StripTile::kStrips], int lane) {
    const int rows = p.parts[0].weight.rows;
    const int first = min((lane < 16 ? strips[0] : strips[1]) * packed::kStripRows, rows - 1);
    const int end = min(first + ExpertTile::kBoxRows, rows);
    GroupScales::prefetch(p.parts[0].coded, chunk_of(p, expert, first),
                          chunk_of(p, expert, end) - 1, lane % 16, 16);
  }

  // The whole workgroup calls these two.
  WF_DEVICE static void fill_pairs(const HopperFewTokensParams& p) {
    PairTable(tables(), isa::thread_x() % kWarpSize)
        .fill<T>(p.codebook, isa::thread_x() / kWarpSize, ExpertTile::kThreads / kWarpSize);
  }
  WF_DEVICE static void fill_scales(const HopperFewTokensParams& p) {
    scales_of(p, ExpertTile::kThreads - 1 - isa::thread_x());
  }

  WF_DEVICE static void multiply(const HopperFewTokensParams& p, const WarpStrips& own,
                                 Pipeline& pipeline, StripAccumulators<Tokens>& acc) {
    const PackedWeight& sizes = p.parts[0].weight;
    const Weight4bit& weight = p.parts[0].coded;
    const int lane = own.lane;
    const int strip = lane < packed::kStripRows ? own.strips[0] : own.strips[1];
    const int row = min(strip * packed::kStripRows + lane % packed::kStripRows, sizes.rows - 1);
    uint32_t chunk = chunk_of(p, own.expert, row);
    const uint32_t last_chunk = chunk_of(p, own.expert, row + 1) - 1;
    GroupScales::Stored stored[kGroups];
    const auto load_scales = [&] {
      GroupScales::load(stored, weight,
                        [&](int group) { return min(chunk + 2 * group, last_chunk); });
      chunk += 2 * kGroups;
    };
    load_scales();
    const GroupScales decode = scales_of(p, kWarpSize);
    const PairTable table(tables(), lane);
    // Matrices 0 and 1 are a chunk of the strip's two halves, and 2 and 3 the next chunk.
    const int codes = isa::opaque((own.warp * packed::kStripRows + lane % 16) * kRowBytes +
                                  (lane / 16 ^ lane / 2 % 4) * kChunkBytes);
    const int tokens = isa::opaque(lane_tokens(lane));
    WF_UNROLL
    for (int i = 0; i < Tokens; ++i) acc[i % 2][i / 8][i / 2 % 4] = 0;

    WF_NO_UNROLL
    for (int left = sizes.blocks; left > 0; --left, pipeline.advance()) {
      float scales[kGroups];
      decode(scales, stored);
      load_scales();
      pipeline.wait_until_full();
      WF_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        StripAccumulators<Tokens> sums = {};
        add_group(sums, table, pipeline.stage() + (codes ^ 2 * kChunkBytes * group),
                  pipeline.stage() + 128 * group, tokens, own.tokens - lane / 4);
        WF_UNROLL
        for (int i = 0; i < 2 * StripTile::kStrips; ++i) {
          const float scale = isa::shuffle(scales[group], 8 * i + lane / 4);
          WF_UNROLL
          for (int j = 0; j < Tokens / 4; ++j) {
            float& total = acc[i / 2][j / 2][i % 2 * 2 + j % 2];
            total = isa::fma(sums[i / 2][j / 2][i % 2 * 2 + j % 2], scale, total);
          }
        }
      }
      release(pipeline.empty());
    }
  }

 private:
  static constexpr int kRowBytes = packed::kBlockK / 2;
  static constexpr int kGroups = 2;  // of scales, in a K block

  WF_DEVICE static int tables() { return isa::shared_base() + HopperFewTokensParams::kTables; }

  // The first of a row.
  WF_DEVICE static uint32_t chunk_of(const HopperFewTokensParams& p, int expert, int row) {
    return static_cast<uint32_t>(expert * p.parts[0].weight.rows + row) *
           (p.matmul.k >> kChunkShift);
  }

  // Threads past the first 32 leave the table as it is.
  WF_DEVICE static GroupScales scales_of(const HopperFewTokensParams& p, int thread) {
    return {p.parts[0].coded, tables() + PairTables::kScaleTable, thread};
  }

  WF_DEVICE static void add_group(StripAccumulators<Tokens>& sums, const PairTable& table,
                                  int codes, int group_start, int tokens, int tokens_left) {
    Words<4> words[StripTile::kStrips];
    WF_UNROLL
    for (int s = 0; s < StripTile::kStrips; ++s)
      words[s] = isa::load_matrices(codes + s * ExpertTile::kBoxBytes);
    WF_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      // Shared memory is the limit, so lanes with no token read nothing.
      Words<4> b[Tokens / 8] = {};
      WF_UNROLL
      for (int t = 0; t < Tokens / 8; ++t) {
        if (8 * t < tokens_left) {
          b[t] = isa::load_shared<Words<4>>(group_start + (tokens ^ chunk * 64) +
                                            8 * t * PackedStageMap::kTokenBytes);
        }
      }
      WF_UNROLL
      for (int i = 0; i < 2 * StripTile::kStrips; ++i) {
        const int s = i % StripTile::kStrips;
        const int byte = i / StripTile::kStrips * 2;
        Words<4> a;
        WF_UNROLL
        for (int j = 0; j < 4; ++j) a[j] = table.decode(words[s][2 * chunk + j % 2], byte + j / 2);
        WF_UNROLL
        for (int t = 0; t < Tokens / 8; ++t)
          isa::mma_16x8x16<T>(sums[s][t], a, b[t][byte], b[t][byte + 1]);
      }
    }
  }
};

}  // namespace wavefit::moe
