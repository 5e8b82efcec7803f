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

template <class T, Target F, int Tokens, class Decoder, int... Pair>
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
  static constexpr int kPairs = sizeof...(Pair);
  static constexpr int kAllStrips = kPairs * kStrips;
  static constexpr int kTiles = Tokens / 16;
  static constexpr int kGroupChunks = Decoder::kGroupChunks;
  // With no sums to scale in between, two chunks go together, and can share their lookups.
  static constexpr int kTogether = kGroupChunks == 0 ? 2 : 1;
  // With a scale for each chunk, RDNA3 has no registers for a second K block.
  static constexpr int kStages =
      F.repeats_operands() && kGroupChunks == 1 && Decoder::kHasOffset ? 1 : 2;

  struct Stage {
    Codes::Stored codes[kPairs];
    Scales::Stored scales[kPairs];
  };

  // One scale group's.
  struct Sums {
    Acc products[kAllStrips][kTiles];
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
        codes_{Codes(p, work.pair(Pair), lane, block)...},
        scales_{Scales(p, work.pair(Pair), lane, block)...},
        stages_{loaded(p.matmul.k - block * packed::kBlockK),
                kStages == 1 ? Stage{}
                             : earlier(has_more, has_more ? packed::kBlockK
                                                          : p.matmul.k - block * packed::kBlockK)},
        tokens_(p, work, lane, block),
        decoder_(p, lane) {
    Scales::fill_tables(work);
    isa::barrier();
    wait_for(stages_);
    tokens_.wait();
  }

  [[nodiscard]] WF_DEVICE Stage loaded(int k_left) const {
    Stage stage;
    (codes_[Pair].load(stage.codes[Pair], k_left), ...);
    (scales_[Pair].load(stage.scales[Pair], k_left), ...);
    return stage;
  }

  // If no earlier K block `exists`, this repeats the last loads, which spares the loop a branch.
  WF_DEVICE Stage earlier(bool exists, int k_left = packed::kBlockK) {
    (codes_[Pair].move_back(exists ? slices_ : 0), ...);
    (scales_[Pair].move_back(exists ? slices_ : 0), ...);
    return loaded(k_left);
  }

  WF_DEVICE void add_blocks(int blocks) {
    WF_NO_UNROLL
    for (; blocks >= 2; blocks -= 2) {
      WF_UNROLL
      for (int i = 0; i < 2; ++i) {
        tokens_.move_back(blocks > i + 1 ? slices_ : 0);
        add_block<true>(stages_[i % kStages]);
        stages_[i % kStages] = earlier(blocks > i + kStages);
        isa::keep_order();
      }
    }
    if (blocks == 1) add_block<false>(stages_[0]);
  }

  template <bool Loads>
  WF_DEVICE void add_block(const Stage& stage) {
    const typename Scales::Decoded scales[] = {scales_[Pair].decode(stage.scales[Pair])...};
    Sums sums;
    WF_UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += kTogether) {
      WF_UNROLL
      for (int i = 0; i < kAllStrips * Decoder::kPlanes; ++i) {
        const int s = i % kAllStrips;
        WF_UNROLL
        for (int own = chunk; own < chunk + kTogether; ++own) {
          multiply(kGroupChunks > 0 ? sums.products[s] : acc_[s], own,
                   decoder_.fragment(stage.codes[s / kStrips], scales[s / kStrips], s % kStrips,
                                     own, i / kAllStrips));
        }
        if constexpr (F.has_few_registers) isa::keep_order();
      }
      if constexpr (Decoder::kHasOffset) multiply(sums.activations, chunk, decoder_.ones());
      isa::keep_order();
      WF_UNROLL
      for (int own = chunk; Loads && own < chunk + kTogether; ++own) tokens_.load(own);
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

  WF_DEVICE void add_scaled(Sums& sums, const Scales::Decoded (&scales)[kPairs], int group) {
    WF_UNROLL
    for (int s = 0; s < kAllStrips; ++s) {
      const float factor = scales[s / kStrips].factor(s % kStrips, group);
      [[maybe_unused]] float offset = 0.0F;
      if constexpr (Decoder::kHasOffset) offset = scales[s / kStrips].offset(s % kStrips, group);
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
    for (int s = 0; s < kAllStrips; ++s) {
      const float factor = Decoder::row_factor(work.pair(s / kStrips), s % kStrips, lane.row());
      WF_UNROLL
      for (int i = 0; i < kTiles * Acc::kCount; ++i) {
        const int token = i / Acc::kCount * 16 + lane.accumulated_token(i % Acc::kCount);
        isa::store_shared(memory + (s / kStrips * Tokens + token) * WaveTile::kTokenBytes +
                              4 * (s % kStrips * packed::kStripRows + lane.row()),
                          acc_[s][i / Acc::kCount][i % Acc::kCount] * factor);
      }
    }
  }

  int slices_;
  Codes codes_[kPairs];
  Scales scales_[kPairs];
  Stage stages_[2];
  TokenLoader<T, F, kTiles, Codes> tokens_;
  Decoder decoder_;
  Acc acc_[kAllStrips][kTiles];
};

template <Target F, PackedVariant V>
struct WaveLoop {
  static constexpr int kTokens = V.tokens;
  static constexpr int kPairs = V.pairs;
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
    } else if constexpr (V.code == PackedCode::kNvfp4) {
      With<Nvfp4Decoder<T, F>>::run(p, work, memory);
    } else {
      With<Mxfp4Decoder<T, F>>::run(p, work, memory);
    }
  }

 private:
  using T = Storage<V.type>;

  template <class Decoder>
  using With = std::conditional_t<kPairs == 1, Product<T, F, kTokens, Decoder, 0>,
                                  Product<T, F, kTokens, Decoder, 0, 1>>;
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
