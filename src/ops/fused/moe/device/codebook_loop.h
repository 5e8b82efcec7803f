// A warp's share of a product with an NF4 or FP4 weight, whose K and blocks are multiples of 64.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/fused/moe/device/direct_loop.h"

namespace wavefit::moe {

// A row's four lanes load a chunk each, which is two scale groups. Lanes two apart then exchange
// halves, so that each MMA has one scale.
template <class T, int Tokens>
class CodebookLoop : public DirectLoop<T, Tokens> {
  using Base = DirectLoop<T, Tokens>;
  using Base::kRows;
  using Base::lane_;

 public:
  static constexpr bool kHasBarriers = true;

  WF_DEVICE static void run(const PackedParams& p, const PackedWork& work, int memory) {
    CodebookLoop loop(p, work);
    const Weight4bit& weight = p.parts[0].coded;
    const int end = work.end_block > 0 ? p.matmul.k : 0;
    int k = work.first_block * kBlockK;
    Block block;
    loop.load(block, weight, k);
    const PairTable table(isa::shared_base(), loop.lane_);
    table.fill<T>(p.codebook, isa::thread_index() / kWarpSize, isa::thread_count() / kWarpSize);
    const GroupScales decode(weight, isa::shared_base() + PairTables::kScaleTable,
                             isa::thread_index());
    isa::barrier();
    WF_NO_UNROLL
    for (; k < end; k += p.slices * kBlockK) {
      const Block own = block;
      if (k + p.slices * kBlockK < end) loop.load(block, weight, k + p.slices * kBlockK);
      float scales[kRows];
      decode(scales, own.scales);
      WF_UNROLL
      for (int group = 0; group < kGroups; ++group) loop.add_group(own, scales, table, group, k);
    }
    isa::barrier();  // the accumulators take the tables' place
    loop.store(memory);
  }

 private:
  static constexpr int kGroupK = 2 * kChunkElements;
  static constexpr int kGroups = 4;  // each lane of a row loads one scale
  static constexpr int kBlockK = kGroups * kGroupK;

  struct Block {
    Words<4> chunks[kRows][kGroups / 2];
    GroupScales::Stored scales[kRows];
  };

  WF_DEVICE CodebookLoop(const PackedParams& p, const PackedWork& work)
      : Base(p, work), last_chunk_((p.matmul.k >> kChunkShift) - 1) {
    WF_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const auto row =
          static_cast<uint32_t>(work.batch * work.weights[0]->rows + Base::row_of(work, i));
      rows_[i] = row * (last_chunk_ + 1);
    }
  }

  // What lies past a row's end repeats its last chunk.
  WF_DEVICE void load(Block& to, const Weight4bit& weight, int k) const {
    const auto chunk = [&](int row, int own) {
      return rows_[row] + min((k >> kChunkShift) + own, last_chunk_);
    };
    WF_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      to.chunks[i / 2][i % 2] = isa::load_once(
          true, weight.packed + uint64_t{chunk(i / 2, i % 2 * 4 + lane_ % 4)} * kChunkBytes);
    }
    GroupScales::load(to.scales, weight, [&](int row) { return chunk(row, lane_ % 4 * 2); });
  }

  WF_DEVICE void add_group(const Block& block, const float (&scales)[kRows], const PairTable& table,
                           int group, int k) {
    const bool is_late = lane_ % 4 >= 2;
    typename Base::Accumulators sums = {};
    WF_UNROLL
    for (int word = 0; word < 2; ++word) {
      Words<4> pairs[kRows];
      WF_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Words<4>& chunk = block.chunks[i][group / 2];
        const uint32_t kept = chunk[group % 2 * 2 + word];
        const uint32_t other = isa::shuffle_xor(chunk[2 - group % 2 * 2 + word], 2);
        const uint32_t bytes = is_late == (group % 2 == 1) ? kept : other;
        WF_UNROLL
        for (int byte = 0; byte < 4; ++byte) pairs[i][byte] = table.decode(bytes, byte);
      }
      Base::multiply(
          sums, pairs,
          k + group * kGroupK + lane_ % 2 * kChunkElements + (is_late ? 16 : 0) + 8 * word);
    }
    float own[kRows];
    WF_UNROLL
    for (int i = 0; i < kRows; ++i) own[i] = isa::shuffle(scales[i], lane_ / 4 * 4 + group);
    Base::add_scaled(sums, own);
  }

  int last_chunk_;        // of a row
  uint32_t rows_[kRows];  // the first chunk of each
};

}  // namespace wavefit::moe
