// A warp's share of a product with an NF4 or FP4 weight, whose K and blocks are multiples of 64.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/fused/moe/device/direct_loop.h"

namespace wavefit::moe {

// A row's four lanes load a chunk each, which is two scale groups. An MMA keeps those apart by
// taking four tokens twice: its first columns have zeros for the second group, and its last for the
// first. So a lane's sums are those of its own chunk's group, and no lane needs another's data.
template <class T, int Tokens>
class CodebookLoop : public WarpLoop<Tokens> {
 public:
  static constexpr bool kHasBarriers = true;

  WF_DEVICE static void run(const PackedParams& p, const PackedWork& work, int memory) {
    CodebookLoop loop(p, work);
    const Weight4bit& weight = p.parts[0].coded;
    const int end = work.end_block > 0 ? p.matmul.k : 0;
    int k = work.first_block * kBlockK;
    Block block;
    loop.load(block, weight, k, end);
    for (int i = 1; i < 3; ++i) loop.prefetch(weight, k + i * p.slices * kBlockK);
    const PairTable table(isa::shared_base(), loop.lane_);
    table.fill<T>(p.codebook, isa::thread_index() / kWarpSize, isa::thread_count() / kWarpSize);
    const GroupScales decode(weight, isa::shared_base() + PairTables::kScaleTable,
                             isa::thread_index());
    isa::barrier();
    WF_NO_UNROLL
    for (; k < end; k += p.slices * kBlockK) {
      const Block own = block;
      float scales[kLaneRows];
      decode(scales, own.scales);
      if (k + p.slices * kBlockK < end) loop.load(block, weight, k + p.slices * kBlockK, end);
      loop.prefetch(weight, k + 3 * p.slices * kBlockK);
      loop.add(own, scales, table);
    }
    isa::barrier();  // the accumulators take the tables' place
    loop.store(memory);
  }

 private:
  static constexpr int kBlockK = 4 * kChunkElements;
  static constexpr int kTiles = Tokens / 4;
  using Accumulators = StripSums[kTiles];

  struct Block {
    Words<4> chunks[kLaneRows];
    GroupScales::Stored scales[kLaneRows];
    Words<4> tokens[kTiles][4];  // later they would queue behind the next block's loads
  };

  WF_DEVICE CodebookLoop(const PackedParams& p, const PackedWork& work)
      : lane_(isa::thread_x()), last_chunk_((p.matmul.k >> kChunkShift) - 1) {
    const int first_row = work.batch * work.weights[0]->rows;
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      rows_[i] = static_cast<uint32_t>(first_row + lane_row(work, i)) * (last_chunk_ + 1);
    }
    WF_UNROLL
    for (int t = 0; t < kTiles; ++t) tokens_[t] = token_at<T>(p, work, 4 * t + lane_ / 4 % 4);
  }

  // What lies past a row's end repeats its last chunk.
  WF_DEVICE void load(Block& to, const Weight4bit& weight, int k, int end) const {
    const int own = min((k >> kChunkShift) + lane_ % 4, last_chunk_);
    WF_UNROLL
    for (int i = 0; i < kLaneRows; ++i)
      to.chunks[i] = isa::load_once(true, weight.packed + uint64_t{rows_[i] + own} * kChunkBytes);
    GroupScales::load(to.scales, weight, [&](int i) { return rows_[i] + own; });
    const int own_k = k + lane_ % 4 * kChunkElements;
    const bool has_tokens = lane_ % 4 / 2 == lane_ / 16 && own_k < end;
    WF_UNROLL
    for (int i = 0; i < 4 * kTiles; ++i)
      to.tokens[i / 4][i % 4] = isa::load_if<Words<4>>(has_tokens, tokens_[i / 4] + own_k + i % 4 * 8);
  }

  // Registers hold too few bytes in flight.
  WF_DEVICE void prefetch(const Weight4bit& weight, int k) const {
    const int own = isa::opaque(lane_) % 4;
    const uint32_t row = own < 2 ? (own == 0 ? rows_[0] : rows_[1]) : own == 2 ? rows_[2] : rows_[3];
    if (const int chunk = k >> kChunkShift; chunk <= last_chunk_)
      isa::prefetch_line(weight.packed + uint64_t{row + chunk} * kChunkBytes);
  }

  WF_DEVICE void add(const Block& block, const float (&scales)[kLaneRows], const PairTable& table) {
    Accumulators sums = {};
    WF_UNROLL
    for (int word = 0; word < 4; ++word) {
      Words<4> pairs[kLaneRows];
      WF_UNROLL
      for (int i = 0; i < 4 * kLaneRows; ++i)
        pairs[i / 4][i % 4] = table.decode(block.chunks[i / 4][word], i % 4);
      WF_UNROLL
      for (int t = 0; t < kTiles; ++t)
        multiply<T>(sums[t], pairs, block.tokens[t][word]);
    }
    WF_UNROLL
    for (int t = 0; t < kTiles; ++t) add_scaled(acc_[t], sums[t], scales);
  }

  WF_DEVICE void store(int memory) const {
    WF_UNROLL
    for (int i = 0; i < 2 * kLaneRows * kTiles; ++i) {
      const int t = i / (2 * kLaneRows);
      const int row = i / 2 % kLaneRows;
      const float own = acc_[t][row / 2][i % 4];
      const float sum = own + isa::shuffle_xor(own, 2);
      const int token = 4 * t + lane_ % 2 * 2 + i % 2;
      if (lane_ % 4 < 2)
        isa::store_shared(memory + token * StripTile::kTokenBytes + 4 * (8 * row + lane_ / 4), sum);
    }
  }

  int lane_;
  int last_chunk_;            // of a row
  uint32_t rows_[kLaneRows];  // the first chunk of each
  const T* tokens_[kTiles];
  Accumulators acc_ = {};
};

}  // namespace wavefit::moe
