// One product of a layer of 4-bit experts with few tokens, on Hopper. Decoding takes nearly all the
// instructions that a unit can issue while it reads, so this leaves the consumers little else to
// do.
//
//   warps 0-15   consumers: four warpgroups, which each take tiles at their own pace
//   warps 16-19  a producer for each: the weight by TMA, and the tokens through the routing
#pragma once

#include "ops/fused/moe/device/groups.h"
#include "ops/fused/moe/device/hopper_loops.h"

namespace wavefit::moe {

template <class T, class Loop, int Tokens>
class HopperFewTokens {
 public:
  using Params = HopperFewTokensParams;
  static constexpr int kMaxThreads = ExpertTile::kThreads;
  static constexpr int kMinResident = 1;

  WF_DEVICE static void run(const Params& p) {
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    const int lane = isa::pinned(isa::fresh_lane());
    const bool produces = warp >= ExpertTile::kConsumerWarps;
    const int warpgroup = produces ? warp % ExpertTile::kWarpgroups : warp / ExpertTile::kBoxStrips;
    const int base = isa::shared_base();
    Pipeline pipeline(base + warpgroup * Params::kBarrierBytes,
                      base + p.first_stage + warpgroup * p.stages * p.stage_map.bytes, p.stages,
                      p.stage_map.bytes);
    const SlotGroups<Tokens> groups(p.routing, base + p.list);
    if (produces) {
      if (lane < HopperTile::kConsumerWarps)
        pipeline.init(lane, 1 + kWarpSize, ExpertTile::kBoxStrips);
      isa::publish_to_async_units();
      if (lane < (Loop::kHasCodebook ? 1 : 2)) isa::prefetch_map(lane == 0 ? p.codes : p.records);
    }
    groups.clear();
    if constexpr (Loop::kHasCodebook) Loop::fill_pairs(p);
    isa::barrier();
    if (!p.waits_late) isa::pdl_wait();
    isa::pdl_launch_dependents();
    if constexpr (Loop::kHasCodebook) Loop::fill_scales(p);
    groups.read(p.routing);
    isa::barrier();
    groups.divide();
    isa::barrier();

    // Neighbours are on different units, so a last round that is not full still has them all.
    const int tiles = isa::uniform(groups.count()) * p.row_tiles;
    const int warpgroups = working(p, tiles);
    const int first =
        warpgroup < warpgroups ? warpgroup * isa::grid_x() + isa::workgroup_x() : tiles;
    const int step = warpgroups * isa::grid_x();
    if (produces) {
      isa::shrink_registers<64>();
      WF_NO_UNROLL
      for (int index = first; index < tiles; index += step)
        produce(p, groups, tile_of(p, groups, index), lane, pipeline, index == first);
      isa::commit_copies();
      isa::wait_for_copies<0>();
    } else {
      isa::grow_registers<104>();
      isa::pdl_wait();
      WF_NO_UNROLL
      for (int index = first; index < tiles; index += step)
        consume(p, tile_of(p, groups, index), warp % ExpertTile::kBoxStrips, lane, pipeline);
    }
  }

 private:
  static constexpr int kTokenTiles = Tokens / 8;
  using Accumulators = StripAccumulators<Tokens>;

  struct Tile : SlotGroup {
    int strips[StripTile::kStrips];  // the first of each box, among the expert's
  };

  // As few warpgroups as need no more rounds, since one alone cannot keep its unit busy.
  WF_DEVICE static int working(const Params& p, int tiles) {
    const int own = ceil_div<unsigned>(max(tiles - isa::workgroup_x(), 1), isa::grid_x());
    return ceil_div<unsigned>(own, ceil_div<unsigned>(own, p.warpgroups));
  }

  WF_DEVICE static Tile tile_of(const Params& p, const SlotGroups<Tokens>& groups, int index) {
    const int group = static_cast<int>(static_cast<unsigned>(index) / p.row_tiles);
    const int row_tile = index - group * p.row_tiles;
    const int first = row_tile * ExpertTile::kBoxStrips * (p.has_halves() ? 1 : 2);
    const int apart = p.has_halves() ? p.outputs / packed::kStripRows : ExpertTile::kBoxStrips;
    return {groups[group], {first, first + apart}};
  }

  // ---- The producer ----

  // Calls use(map, coordinates, offset in a stage, bytes) for each box of a K block.
  template <class Use>
  WF_DEVICE static void for_each_box(const Params& p, const Tile& tile, int block, const Use& use) {
    WF_UNROLL
    for (int s = 0; s < StripTile::kStrips; ++s) {
      if (s > 0 && tile.strips[s] * packed::kStripRows >= p.matmul.m) break;
      const isa::TmaCoords coords = Loop::box(p, tile.expert, tile.strips[s], block);
      use(p.codes, coords, s * ExpertTile::kBoxBytes, ExpertTile::kBoxBytes);
      if (!Loop::kHasCodebook) {
        use(p.records, {block * p.stage.record_bytes / 2, coords.batch},
            p.stage_map.records + s * p.stage_map.record_box_bytes,
            ExpertTile::kBoxStrips * p.stage.record_bytes);
      }
    }
  }

  WF_DEVICE static void produce(const Params& p, const SlotGroups<Tokens>& groups, const Tile& tile,
                                int lane, Pipeline& pipeline, bool is_first) {
    const int blocks = p.parts[0].weight.blocks;
    const bool copies = isa::elected();
    // Half a warp takes a token.
    const int own = ExpertStage::kTokens + PackedStageMap::vector(lane / 16, lane % 16);
    const T* sources[Tokens / 2] = {};
    WF_NO_UNROLL
    for (int block = 0; block < blocks; ++block, pipeline.advance()) {
      pipeline.wait_until_empty();
      const int stage = pipeline.stage();
      // The weight would only push the code and the tokens out of L2.
      const uint64_t policy = isa::cache_policy(Loop::ends_lines(block));
      int bytes = 0;
      for_each_box(p, tile, block,
                   [&](const TensorMap& map, isa::TmaCoords coords, int offset, int size) {
                     if (copies)
                       isa::tma_load(stage + offset, map, coords, pipeline.full(), policy);
                     bytes += size;
                   });
      if (block == 0) {
        if (is_first && p.waits_late && copies) prefetch(p, tile);
        if constexpr (Loop::kHasCodebook) Loop::prefetch_scales(p, tile.expert, tile.strips, lane);
        groups.list(tile, lane, stage + p.stage_map.slots);
        find_tokens(p, tile, lane, stage + p.stage_map.slots, sources);
        isa::pdl_wait();
      }
      const int k = block * packed::kBlockK + lane % 16 * packed::kOctet;
      WF_UNROLL
      for (int token = 0; token < Tokens; token += 2) {
        if (token + lane / 16 >= tile.slots) break;
        isa::copy_async_if(k < p.matmul.k, stage + own + token * PackedStageMap::kTokenBytes,
                           sources[token / 2] + k);
      }
      isa::arrive_after_copies(pipeline.full());
      if (copies) isa::arrive_expecting(pipeline.full(), bytes);
      isa::warp_barrier();
    }
  }

  // Memory would otherwise be idle while the previous kernel ends.
  WF_DEVICE static void prefetch(const Params& p, const Tile& tile) {
    constexpr int kBlocks = 4;
    WF_NO_UNROLL
    for (int block = 1; block < min(p.parts[0].weight.blocks, kBlocks); ++block) {
      for_each_box(p, tile, block, [](const TensorMap& map, isa::TmaCoords coords, int, int) {
        isa::tma_prefetch(map, coords);
      });
    }
  }

  WF_DEVICE static void find_tokens(const Params& p, const Tile& tile, int lane, int slots,
                                    const T* (&sources)[Tokens / 2]) {
    const unsigned slot = isa::load_shared<uint16_t>(slots + 2 * min(lane, tile.slots - 1));
    const auto row = static_cast<int>(p.product == Product::kUp ? slot / p.routing.top : slot);
    WF_UNROLL
    for (int token = 0; token < Tokens; token += 2) {
      sources[token / 2] = static_cast<const T*>(p.matmul.mma_b.data) +
                           static_cast<unsigned>(isa::shuffle(row, token + lane / 16) * p.matmul.k);
    }
  }

  // ---- A consumer ----

  WF_DEVICE static void consume(const Params& p, const Tile& tile, int warp, int lane,
                                Pipeline& pipeline) {
    const WarpStrips own = {
        tile.expert, tile.slots, {tile.strips[0] + warp, tile.strips[1] + warp}, warp, lane};
    // A lane's accumulators are two tokens of row r, then the same two of row r + 8.
    uint32_t slots[kTokenTiles];
    pipeline.wait_until_full();
    WF_UNROLL
    for (int t = 0; t < kTokenTiles; ++t)
      slots[t] =
          isa::load_shared<uint32_t>(pipeline.stage() + p.stage_map.slots + 16 * t + lane % 4 * 4);
    Accumulators acc;
    Loop::multiply(p, own, pipeline, acc);

    const auto row_of = [&](int s, int half) {
      return own.strips[s] * packed::kStripRows + 8 * half + lane / 4;
    };
    if (p.matmul.bias.data != nullptr) {
      WF_UNROLL
      for (int i = 0; i < 2 * StripTile::kStrips; ++i) {
        const int row = min(row_of(i / 2, i % 2), p.matmul.m - 1);
        const float bias = load_float<DeviceMath>(
            p.matmul.bias.data, p.matmul.bias.index(tile.expert, row, 0), p.matmul.bias_type);
        WF_UNROLL
        for (int j = 0; j < 2 * kTokenTiles; ++j) acc[i / 2][j / 2][i % 2 * 2 + j % 2] += bias;
      }
    }
    const auto store = [&](int t, int second, int output, float value) {
      const unsigned slot = slots[t] >> 16 * second & 0xFFFF;
      isa::store_if(8 * t + lane % 4 * 2 + second < tile.slots && output < p.outputs,
                    static_cast<T*>(p.matmul.out.data) + (slot * p.outputs + output),
                    round_to<T>(value).bits);
    };
    WF_UNROLL
    for (int t = 0; t < kTokenTiles; ++t) {
      if (8 * t >= tile.slots) break;
      if (!p.is_gated()) {
        WF_UNROLL
        for (int i = 0; i < 4 * StripTile::kStrips; ++i) {
          float value = acc[i / 4][t][i % 4];
          if (p.product == Product::kUp)
            value = Activation{ActivationKind::kRelu2, false, 0, 0}.of<DeviceMath>(value, 0).value;
          store(t, i % 2, row_of(i / 4, i / 2 % 2), value);
        }
        continue;
      }
      // If gate and up alternate, a gate's lane takes the first token, and its up's the second.
      const bool pairs = p.activation.interleaved;
      const int odd = lane / 4 % 2;
      float gates[4];
      float ups[4];
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        gates[i] = acc[0][t][i];
        ups[i] = acc[1][t][i];
        if (!pairs) continue;
        const float first = acc[i / 2][t][i % 2 * 2];
        const float second = acc[i / 2][t][i % 2 * 2 + 1];
        const float other = isa::shuffle_xor(odd != 0 ? first : second, 4);
        gates[i] = odd != 0 ? other : first;
        ups[i] = odd != 0 ? second : other;
      }
      p.activation.specialize([&](const Activation& activation) {
        WF_UNROLL
        for (int i = 0; i < 4; ++i) gates[i] = activation.of<DeviceMath>(gates[i], ups[i]).value;
      });
      WF_UNROLL
      for (int i = 0; i < 4; ++i)
        store(t, pairs ? odd : i % 2, pairs ? row_of(i / 2, i % 2) / 2 : row_of(0, i / 2),
              gates[i]);
    }
  }
};

template <FewTokensVariant V, class T = Storage<V.type>>
using FewTokensHopper =
    HopperFewTokens<T,
                    std::conditional_t<V.layout == Layout::kCodebook, CodebookStages<T, V.tokens>,
                                       PackedStages<T, V.code, V.tokens>>,
                    V.tokens>;

}  // namespace wavefit::moe
