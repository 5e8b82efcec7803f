// A warp's share of a product with an NF4 or FP4 weight, whose K and blocks are multiples of 64.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/fused/moe/device/direct_loop.h"

namespace wavefit::moe {

// A row's four lanes load a chunk each, which is two scale groups. An MMA keeps those apart by
// taking four tokens twice: its first columns have zeros for the second group, and its last for the
// first. So a lane's sums are those of its own chunk's group.
template <class T>
class CodebookLoop : public WarpLoop<4> {
 public:
  static constexpr bool kHasBarriers = true;

  WF_DEVICE static void run(const PackedParams& p, const PackedWork& work, int memory) {
    CodebookLoop loop(p, work);
    const Weight4bit& weight = p.parts[0].coded;
    const int end = work.end_block > 0 ? p.matmul.k : 0;
    const int step = p.slices * kBlockK;
    int k = work.first_block * kBlockK;
    Block blocks[kStages];
    isa::pdl_wait();
    WF_UNROLL
    for (int i = 0; i < kStages; ++i) loop.load(blocks[i], weight, k + i * step, end);
    const PairTable table(isa::shared_base(), loop.lane_);
    table.fill<T>(p.codebook, isa::thread_index() / kWarpSize, isa::thread_count() / kWarpSize);
    const GroupScales decode(weight, isa::shared_base() + PairTables::kScaleTable,
                             isa::thread_index());
    isa::barrier();
    WF_NO_UNROLL
    for (; k < end; k += kStages * step) {
      // In turn, since a copy of a block would wait for its loads.
      WF_UNROLL
      for (int i = 0; i < kStages; ++i) {
        if (i > 0 && k + step >= end) break;
        loop.add(blocks[i], decode, table);
        loop.load(blocks[i], weight, k + (kStages + i) * step, end);
      }
    }
    isa::barrier();  // the accumulators take the tables' place
    loop.store(memory);
  }

 private:
  static constexpr int kBlockK = 4 * kChunkElements;
  static constexpr int kStages = 2;  // in registers

  struct Block {
    Words<4> chunks[kLaneRows];
    GroupScales::Stored scales[kLaneRows / 2];  // a group's two lanes take two rows each
    Words<4> token[4];  // later it would queue behind the next block's loads
  };

  WF_DEVICE CodebookLoop(const PackedParams& p, const PackedWork& work)
      : lane_(isa::thread_x()),
        last_chunk_((p.matmul.k >> kChunkShift) - 1),
        token_(token_at<T>(p, work, static_cast<int>(lane_ / 4 % 4))) {
    const int first_row = work.batch * work.weights[0]->rows;
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i)
      rows_[i] = static_cast<uint32_t>(first_row + lane_row(work, i)) * (last_chunk_ + 1);
  }

  // What lies past a row's end repeats its last chunk.
  WF_DEVICE void load(Block& to, const Weight4bit& weight, int k, int end) const {
    const int own = min((k >> kChunkShift) + static_cast<int>(lane_ % 4), last_chunk_);
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i)
      to.chunks[i] = isa::load_once_reading_ahead(
          k < end, weight.packed + uint64_t{rows_[i] + own} * kChunkBytes);
    GroupScales::load(to.scales, weight, [&](int i) {
      return (lane_ % 2 == 0 ? rows_[2 * i] : rows_[2 * i + 1]) + own;
    });
    const int own_k = k + static_cast<int>(lane_ % 4) * kChunkElements;
    const bool has_token = lane_ % 4 / 2 == lane_ / 16 && own_k < end;
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      to.token[i] = isa::load_if<Words<4>>(has_token, token_ + own_k + 8 * i);
  }

  WF_DEVICE void add(const Block& block, const GroupScales& decode, const PairTable& table) {
    StripSums sums = {};
    WF_UNROLL
    for (int word = 0; word < 4; ++word) {
      Words<4> pairs[kLaneRows];
      WF_UNROLL
      for (int i = 0; i < 4 * kLaneRows; ++i)
        pairs[i / 4][i % 4] = table.decode(block.chunks[i / 4][word], i % 4);
      multiply<T>(sums, pairs, block.token[word]);
    }
    float own[kLaneRows / 2];
    decode(own, block.scales);
    float scales[kLaneRows];
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i) scales[i] = isa::shuffle(own[i / 2], (lane_ & ~1U) + i % 2);
    add_scaled(acc_, sums, scales);
  }

  WF_DEVICE void store(int memory) const {
    const auto lane = static_cast<int>(lane_);
    WF_UNROLL
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      const float own = acc_[i / 4][i % 4];
      const float sum = own + isa::shuffle_xor(own, 2);
      const int token = lane % 2 * 2 + i % 2;
      if (lane % 4 < 2)
        isa::store_shared(memory + token * StripTile::kTokenBytes + 4 * (i / 2 * 8 + lane / 4),
                          sum);
    }
  }

  unsigned lane_;
  int last_chunk_;  // of a row
  const T* token_;
  uint32_t rows_[kLaneRows];  // the first chunk of each
  StripSums acc_ = {};
};

}  // namespace wavefit::moe
