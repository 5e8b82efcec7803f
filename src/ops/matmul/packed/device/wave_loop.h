// A wave's share of a small-M GEMM, on MFMA or WMMA. The tokens are A and the weight is B, so all
// of a lane's accumulators are for one row of the weight, and have one scale.
//
// K is walked from its end, so only the first loads need checks. The codes of two K blocks are in
// flight, and each chunk of the activations is loaded again as soon as it has been multiplied.
#pragma once

#include "ops/matmul/common/device/accumulators.h"
#include "ops/matmul/packed/device/wave_decoders.h"

namespace wavefit {
namespace streamed {

template <class T, Target F, int Tokens, class Decoder>
class Product {
 public:
  // Every wave of the workgroup calls this, even one with no K blocks.
  WF_DEVICE static void run(const PackedParams& p, const PackedWork& work, int memory) {
    const int blocks = isa::opaque_uniform(
        ceil_div<unsigned>(max(work.end_block - work.first_block, 0), p.slices));
    const int last = blocks > 0 ? work.first_block + (blocks - 1) * p.slices : 0;
    Product product(p, work, own_lane(), last, blocks > 1);
    product.add_blocks(blocks);
    isa::barrier();  // the accumulators take the tables' place
    product.store(work, own_lane(), memory);
  }

 private:
  using Codes = Decoder::Codes;
  using Scales = Decoder::Scales;
  using Acc = FragmentAccumulators<FragmentShape{F}>;
  static constexpr auto kType = std::is_same_v<T, Bf16> ? MatrixType::kBf16 : MatrixType::kFp16;
  static constexpr int kTiles = Tokens / 16;
  static constexpr int kGroupChunks = Decoder::kGroupChunks;

  struct Stage {
    Codes::Stored codes;
    Scales::Stored scales;
  };

  // One scale group's.
  struct Sums {
    Acc products[kStrips][kTiles];
    Acc activations[kTiles];
  };

  // Found anew each time, so that no register holds it in between.
  WF_DEVICE static Lane<F> own_lane() {
    return {static_cast<unsigned>(isa::opaque(isa::thread_x())) % F.wave_size};
  }

  // The tables are filled while the first loads are in flight.
  WF_DEVICE Product(const PackedParams& p, const PackedWork& work, Lane<F> lane, int block,
                    bool has_more)
      : slices_(p.slices),
        codes_(p, work, lane, block),
        scales_(p, work, lane, block),
        stages_{
            loaded(p.matmul.k - block * packed::kBlockK),
            earlier(has_more, has_more ? packed::kBlockK : p.matmul.k - block * packed::kBlockK)},
        tokens_(p, work, lane, block),
        decoder_(p, lane) {
    Scales::fill_tables(work);
    isa::barrier();
    wait_for(stages_);
    tokens_.wait();
  }

  [[nodiscard]] WF_DEVICE Stage loaded(int k_left) const {
    Stage stage;
    codes_.load(stage.codes, k_left);
    scales_.load(stage.scales, k_left);
    return stage;
  }

  // If no earlier K block `exists`, this repeats the last loads, which spares the loop a branch.
  WF_DEVICE Stage earlier(bool exists, int k_left = packed::kBlockK) {
    codes_.move_back(exists ? slices_ : 0);
    scales_.move_back(exists ? slices_ : 0);
    return loaded(k_left);
  }

  WF_DEVICE void add_blocks(int blocks) {
    WF_NO_UNROLL
    for (; blocks >= 2; blocks -= 2) {
      WF_UNROLL
      for (int i = 0; i < 2; ++i) {
        tokens_.move_back(blocks > i + 1 ? slices_ : 0);
        add_block<true>(stages_[i]);
        stages_[i] = earlier(blocks > i + 2);
        isa::keep_order();
      }
    }
    if (blocks == 1) add_block<false>(stages_[0]);
  }

  template <bool Loads>
  WF_DEVICE void add_block(const Stage& stage) {
    const auto scales = scales_.decode(stage.scales);
    Sums sums;
    WF_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      WF_UNROLL
      for (int i = 0; i < kStrips * Decoder::kPlanes; ++i) {
        const int s = i % kStrips;
        multiply(kGroupChunks > 0 ? sums.products[s] : acc_[s], chunk,
                 decoder_.fragment(stage.codes, scales, s, chunk, i / kStrips));
        if constexpr (F.has_few_registers) isa::keep_order();
      }
      if constexpr (Decoder::kHasOffset) multiply(sums.activations, chunk, decoder_.ones());
      isa::keep_order();
      if (Loads) tokens_.load(chunk);
      if constexpr (kGroupChunks > 0) {
        if ((chunk + 1) % kGroupChunks == 0) add_scaled(sums, scales, chunk / kGroupChunks);
      }
    }
    isa::keep_order();
  }

  WF_DEVICE void multiply(Acc (&acc)[kTiles], int chunk, const Lane<F>::Fragment& weight) const {
    WF_UNROLL
    for (int t = 0; t < kTiles; ++t) acc[t].template mma<kType>(tokens_.fragment(chunk, t), weight);
  }

  WF_DEVICE void add_scaled(Sums& sums, const Scales::Decoded& scales, int group) {
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      const float factor = scales.factor(s, group);
      [[maybe_unused]] float offset = 0.0F;
      if constexpr (Decoder::kHasOffset) offset = Decoder::offset(scales.zero(s, group));
      WF_UNROLL
      for (int i = 0; i < kTiles * Acc::kCount; ++i) {
        const int t = i / Acc::kCount;
        float sum = sums.products[s][t][i % Acc::kCount];
        if (Decoder::kHasOffset) sum = isa::fma(sums.activations[t][i % Acc::kCount], -offset, sum);
        acc_[s][t][i % Acc::kCount] = isa::fma(sum, factor, acc_[s][t][i % Acc::kCount]);
      }
      // Otherwise the compiler puts off all additions to the end of the loop.
      WF_UNROLL
      for (Acc& acc : acc_[s])
        acc = bit_cast<Acc>(isa::opaque_words(bit_cast<Words<Acc::kCount>>(acc)));
    }
    sums = {};
  }

  WF_DEVICE void store(const PackedWork& work, Lane<F> lane, int memory) const {
    WF_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      const float factor = Decoder::row_factor(work, s, lane.row());
      WF_UNROLL
      for (int i = 0; i < kTiles * Acc::kCount; ++i) {
        const int token = i / Acc::kCount * 16 + lane.accumulated_token(i % Acc::kCount);
        isa::store_shared(
            memory + token * WaveTile::kTokenBytes + 4 * (s * packed::kStripRows + lane.row()),
            acc_[s][i / Acc::kCount][i % Acc::kCount] * factor);
      }
    }
  }

  int slices_;
  Codes codes_;
  Scales scales_;
  Stage stages_[2];
  TokenLoader<T, F, kTiles, Codes> tokens_;
  Decoder decoder_;
  Acc acc_[kStrips][kTiles];
};

template <Target F, PackedVariant V>
struct WaveLoop {
  static constexpr int kTokens = V.tokens;
  static constexpr int kLanes = F.wave_size;
  static constexpr int kMaxThreads = WaveTile::max_threads(F, V);
  static constexpr int kTokenBytes = WaveTile::kTokenBytes;
  static constexpr bool kHasBarriers = true;

  // The lanes that shared memory serves together read the same token, or two that are 32 banks
  // apart.
  WF_DEVICE static int token_of(unsigned thread) {
    const unsigned token = thread / 8;
    if (F.read_order == LaneOrder::kConsecutive) return static_cast<int>(token);
    return static_cast<int>(token / 4 * 4 + token % 2 * 2 + (token ^ token / 2 ^ thread / 4) % 2);
  }

  WF_DEVICE static void run(const PackedParams& p, const PackedWork& work, int memory) {
    isa::pdl_wait();
    if constexpr (!WaveTile::is_built(F, V)) {
      return;
    } else if constexpr (V.has_codebook) {
      if (p.parts[0].coded.nested()) return With<CodebookDecoder<T, F, true>>::run(p, work, memory);
      With<CodebookDecoder<T, F, false>>::run(p, work, memory);
    } else if constexpr (is_integer(V.code)) {
      if (p.parts[0].weight.format.group_shift == packed::kBlockShift)
        return With<IntegerDecoder<T, F, V.code, 1>>::run(p, work, memory);
      With<IntegerDecoder<T, F, V.code, kChunks>>::run(p, work, memory);
    } else {
      With<E2m1Decoder<T, F, V.code>>::run(p, work, memory);
    }
  }

 private:
  using T = Storage<V.type>;

  template <class Decoder>
  using With = Product<T, F, kTokens, Decoder>;
};

template <PackedVariant V>
struct Instances {
  template <Target F>
  using On = PackedGemm<WaveLoop<F, V>>;
};

}  // namespace streamed

template <PackedVariant V>
using PackedWaveKernel = isa::ForTarget<streamed::Instances<V>::template On>;

}  // namespace wavefit
