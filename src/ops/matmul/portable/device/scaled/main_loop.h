// Multiplies one tile. The weight goes from global memory straight into the MMAs' registers, and
// the tokens go through shared memory.
#pragma once

#include <utility>

#include "ops/matmul/portable/device/scaled/block_scales.h"
#include "ops/matmul/portable/device/scaled/vector_loader.h"

namespace wavefit::scaled {

// K is walked from its end. So the one K block that may be short is loaded before the loop, which
// then needs no checks, and all tiles add in the same order. Rows past a tile's edge repeat its
// last one.
//
// Registers and shared memory are double-buffered, and a K block has one barrier. It is a sequence
// of MMAs, each of one fragment of tokens by all of the wave's rows, over one K step. Scheduling
// barriers keep each load, read and write between the two MMAs where it is written.
template <ScaledShape S>
class MainLoop {
 public:
  // Issues the first loads. A tile with K = 0 runs one K block of zeros.
  WF_DEVICE MainLoop(const GemmParams& p, const GemmTile& tile, const ThreadCoords& thread,
                     int shared)
      : k_blocks_(isa::opaque_uniform(k_blocks_of(tile))),
        token_loader_(p.matmul.mma_b, false, tile.batch, last_k_of(tile), thread.index % kVectors,
                      [&](int i) {
                        return tile.column +
                               min(first_token(thread) + i * kTokensApart, tile.columns - 1);
                      }),
        weight_loader_(p.matmul.mma_a, p.a_encoding.preshuffled, tile.batch, last_k_of(tile),
                       shape().vector_of(thread.lane),
                       [&](int i) {
                         const int row = thread.first_row + i * kAccessRows +
                                         shape().weight_row(shape().row_of(thread.lane));
                         return tile.row + min(row, tile.rows - 1);
                       }),
        scales_(p, tile, thread, last_k_of(tile)),
        shared_(shared),
        write_(first_token(thread) * kPitch + thread.index % kVectors * kVectorBytes),
        read_(shape().row_of(thread.lane) * kPitch +
              shape().vector_of(thread.lane) * kVectorBytes) {
    const int bytes = kElementBytes * (tile.k_end - last_k_of(tile));
    token_loader_.template load_residue<true>(tokens_, bytes);
    // A preshuffled weight is padded with zeros, and a 16-bit one is always preshuffled.
    weight_loader_.template load_residue<kElementBytes == 1>(
        weights_[0], p.a_encoding.preshuffled ? round_up(bytes, kVectorBytes) : bytes);
  }

  // On return, no wave is using the stages.
  WF_DEVICE void run(WaveAccumulators<S>& acc) {
    WF_UNROLL
    for (int i = 0; i < kTokenLoads; ++i) store(i, stage_base(0));
    WF_NO_UNROLL
    while (k_blocks_ >= 2) {
      run_block(acc, 0, true, Mmas());
      run_block(acc, 1, true, Mmas());
    }
    if (k_blocks_ == 1) run_block(acc, 0, false, Mmas());
    isa::barrier();
  }

 private:
  WF_DEVICE static constexpr ScaledShape shape() { return S; }

  static constexpr bool kPromotes = S.variant.promotes();
  static constexpr int kElementBytes = S.element_bytes();
  static constexpr int kVectorBytes = ScaledShape::kVectorBytes;
  static constexpr int kBlockK = S.block_k();
  static constexpr int kVectors = S.vectors();
  static constexpr int kAccessRows = S.access_rows();
  static constexpr int kAccessVectors = S.access_vectors();
  static constexpr int kPitch = S.token_pitch();
  static constexpr int kPlaneBytes = S.k_block_bytes;
  static constexpr int kStageBytes = S.stage_bytes();
  static constexpr int kTokensApart = S.threads() / kVectors;
  static constexpr int kWeightRows = S.wave_rows / kAccessRows;
  static constexpr int kFragmentsM = WaveAccumulators<S>::kFragmentsM;
  static constexpr int kFragmentsN = WaveAccumulators<S>::kFragmentsN;

  // A fragment of tokens runs a group of K steps together. To promote, the group is 128 of K, so
  // that only one fragment's accumulators wait for their turn.
  static constexpr int kGroupSteps = kPromotes ? S.k_steps() * kScaleBlock / kBlockK : 1;
  static constexpr int kMmas = S.k_steps() * kFragmentsN;

  // Reads stay dsrd_preload ahead. Loads that are not preloaded share the first half of a K block,
  // and the writes end it.
  static constexpr int kMmaReads = S.fragment_reads();
  static constexpr int kReads = kMmas * kMmaReads;
  static constexpr int kEarlyReads = min(kMmaReads + S.dsrd_preload, kReads);
  static constexpr int kTokenLoads = S.token_loads();
  static constexpr int kLoads = S.loads();
  static constexpr int kEarlyLoads = min(S.dvmem_preload, kLoads);
  static constexpr int kMmaLoads = ceil_div(kLoads - kEarlyLoads, kMmas / 2);
  static constexpr int kMmaWrites = ceil_div(kTokenLoads, kMmas / 2);
  static_assert(kMmas >= 2 && kTokenLoads * kTokensApart == S.variant.tokens);

  using TokenLoader = VectorLoader<kElementBytes, kTokenLoads, kVectors, kVectors>;
  using WeightLoader = VectorLoader<kElementBytes, kWeightRows, kVectors, kAccessVectors>;
  using Weights = WeightLoader::KBlock;
  using Scales = std::conditional_t<S.variant.has_blocks, BlockScales<S>, NoBlockScales<S>>;
  using Mmas = std::make_integer_sequence<int, kMmas>;
  using Layout = Fragment<S>;

  // On AMD, short rows that are written together must be two apart to miss each other's banks.
  WF_DEVICE static int first_token(const ThreadCoords& thread) {
    const int row = thread.index / kVectors;
    return kVectors == 4 && !S.target.has_mma() ? static_cast<int>(exchange_bits(row, 0, 1)) : row;
  }

  WF_DEVICE static int k_blocks_of(const GemmTile& tile) {
    return max<int>(ceil_div<unsigned>(tile.k_end - tile.k_begin, kBlockK), 1);
  }
  WF_DEVICE static int last_k_of(const GemmTile& tile) {
    return tile.k_begin + (k_blocks_of(tile) - 1) * kBlockK;
  }

  WF_DEVICE static int fragment_of(int mma) { return mma / kGroupSteps % kFragmentsN; }
  WF_DEVICE static int group_of(int mma) { return mma / (kGroupSteps * kFragmentsN); }
  WF_DEVICE static int k_step_of(int mma) {
    return group_of(mma) * kGroupSteps + mma % kGroupSteps;
  }

  // What one MMA of a K block passes to a later one.
  struct State {
    Fragment<S> tokens[kMmas];
    Fragment<S> weights[kGroupSteps][kFragmentsM];
    Scales::Partial partials[2];
  };

  // Multiplies `stage`, and if it `loads`, fills the other. With a loop over the MMAs, clang would
  // resolve the arrays' indices too late to keep them in registers.
  template <int... Mma>
  WF_DEVICE void run_block(WaveAccumulators<S>& acc, int stage, bool loads,
                           std::integer_sequence<int, Mma...> /*mmas*/) {
    State state;
    --k_blocks_;
    if (loads) {
      const bool exists = stage == 0 || k_blocks_ > 0;
      token_loader_.move_back(exists);
      weight_loader_.move_back(exists);
      scales_.load_previous(exists);
      load<kEarlyLoads>(weights_[1 - stage], 0);
    }
    // The loads go first, which also keeps ptxas from putting them off.
    isa::barrier();
    read<kEarlyReads>(state.tokens, stage_base(stage), 0);
    (run_mma(acc, state, stage, loads, Mma), ...);
    if constexpr (kPromotes)
      state.partials[(kMmas / kGroupSteps - 1) % 2].add_to(acc.at[kFragmentsN - 1]);
    isa::keep_order();
  }

  WF_DEVICE void run_mma(WaveAccumulators<S>& acc, State& state, int stage, bool loads, int mma) {
    const int fragment = fragment_of(mma);
    const int k_step = mma % kGroupSteps;
    isa::keep_order();
    WF_UNROLL
    for (int i = 0; i < kMmaWrites; ++i) {
      const int write = kTokenLoads - (kMmas - mma) * kMmaWrites + i;
      if (loads && write >= 0) store(write, stage_base(1 - stage));
    }
    if (fragment == 0) to_fragments(state.weights[k_step], weights_[stage], k_step_of(mma));
    if constexpr (kPromotes) {
      const int index = mma / kGroupSteps;
      auto& partial = state.partials[index % 2];
      if (k_step == 0) scales_.begin(partial, stage_base(stage), group_of(mma), fragment);
      multiply(partial.block_acc, state.weights[k_step], state.tokens[mma]);
      // The previous partial is added only now, so that nothing waits for its MMAs.
      isa::keep_order();
      if (k_step == 0 && index > 0)
        state.partials[1 - index % 2].add_to(acc.at[fragment_of(mma - 1)]);
    } else {
      multiply(acc.at[fragment], state.weights[k_step], state.tokens[mma]);
    }
    isa::keep_order();
    read<kMmaReads>(state.tokens, stage_base(stage), kEarlyReads + mma * kMmaReads);
    if (loads) load<kMmaLoads>(weights_[1 - stage], kEarlyLoads + mma * kMmaLoads);
  }

  [[nodiscard]] WF_DEVICE int stage_base(int stage) const { return shared_ + stage * kStageBytes; }

  // The tokens come first, since they are needed first, and then the weight as it will be used.
  template <int Count>
  WF_DEVICE void load(Weights& weights, int first) {
    WF_UNROLL
    for (int n = 0; n < Count; ++n) {
      const int i = first + n;
      const int own = i - kTokenLoads;
      isa::keep_order();
      if (own < 0) {
        token_loader_.load(tokens_, i, 0);
      } else if (i < kLoads) {
        weight_loader_.load(weights, own % kWeightRows,
                            WeightLoader::kPerRow - 1 - own / kWeightRows);
      }
    }
  }

  WF_DEVICE void store(int i, int base) const {
    WF_UNROLL
    for (int plane = 0; plane < Layout::kPlanes; ++plane) {
      isa::store_shared(base + write_ + i * kTokensApart * kPitch + plane * kPlaneBytes,
                        plane_of<S, type_of_b(S.variant.type)>(tokens_.vectors[i][0], plane));
    }
    if (i == kTokenLoads - 1) scales_.store(base);
  }

  template <int Count>
  WF_DEVICE void read(Fragment<S> (&tokens)[kMmas], int base, int first) const {
    WF_UNROLL
    for (int n = 0; n < Count; ++n) {
      const int i = first + n;
      if (i >= kReads) continue;
      const int mma = i / kMmaReads;
      const int vector = i % kMmaReads;
      const int row =
          fragment_of(mma) * ScaledShape::kFragmentRows + vector % Layout::kHalves * kAccessRows;
      const int column = Layout::access_in(k_step_of(mma), vector) * kAccessVectors;
      tokens[mma].vectors[vector] =
          isa::load_shared<Words<4>>(base + read_ + Layout::plane_in(vector) * kPlaneBytes +
                                     row * kPitch + column * kVectorBytes);
    }
  }

  WF_DEVICE static void to_fragments(Fragment<S> (&fragments)[kFragmentsM], const Weights& weights,
                                     int k_step) {
    WF_UNROLL
    for (int i = 0; i < kFragmentsM * Layout::kVectors; ++i) {
      const int row = i / Layout::kVectors;
      const int vector = i % Layout::kVectors;
      fragments[row].vectors[vector] = plane_of<S, type_of_a(S.variant.type)>(
          weights.vectors[row * Layout::kHalves + vector % Layout::kHalves]
                         [Layout::access_in(k_step, vector)],
          Layout::plane_in(vector));
    }
  }

  WF_DEVICE static void multiply(MmaAccumulators<S> (&acc)[kFragmentsM],
                                 const Fragment<S> (&weights)[kFragmentsM],
                                 const Fragment<S>& tokens) {
    WF_UNROLL
    for (int row = 0; row < kFragmentsM; ++row) fragment_mma<S>(acc[row], weights[row], tokens);
  }

  int k_blocks_;  // that remain
  TokenLoader token_loader_;
  WeightLoader weight_loader_;
  Scales scales_;
  int shared_;
  int write_;
  int read_;
  TokenLoader::KBlock tokens_;
  Weights weights_[2];
};

}  // namespace wavefit::scaled
