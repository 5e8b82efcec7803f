// Multiplies one tile. The weight goes from global memory straight into the registers that the
// matrix instructions read, and the tokens go through shared memory.
#pragma once

#include <utility>

#include "ops/matmul/portable/device/scaled/block_scales.h"
#include "ops/matmul/portable/device/scaled/piece_loader.h"

namespace wavefit::scaled {

// The depth is walked from its end. So the one step that may be short is loaded before the loop,
// which then needs no checks, and all tiles add in the same order. Lines past a tile's edge repeat
// its last one.
//
// A step multiplies one set of registers by one buffer while it fills the others, and has one
// barrier. It is a row of products, each of one fragment of tokens over one slice, by all of
// the wave's rows. Scheduling barriers keep each load, read and write between the two products
// where it is written.
template <ScaledShape S>
class MainLoop {
 public:
  // It sends for the first operands. A tile with no depth takes one step of zeros.
  WF_DEVICE MainLoop(const GemmParams& p, const GemmTile& tile, const Seat& seat, int shared)
      : steps_(isa::opaque_uniform(steps_of(tile))),
        token_loader_(p.matmul.mma_b, false, tile.batch, last_step_of(tile), seat.thread % kPieces,
                      [&](int i) {
                        return tile.column +
                               min(seat.thread / kPieces + i * kTokensApart, tile.columns - 1);
                      }),
        weight_loader_(p.matmul.mma_a, p.a_encoding.preshuffled, tile.batch, last_step_of(tile),
                       shape().piece_of(seat.lane),
                       [&](int i) {
                         const int row = seat.first_row + i * kAccessLines +
                                         shape().row_for(shape().line_of(seat.lane));
                         return tile.row + min(row, tile.rows - 1);
                       }),
        scales_(p, tile, seat, last_step_of(tile)),
        shared_(shared),
        written_(seat.thread / kPieces * kPitch + seat.thread % kPieces * kPieceBytes),
        read_(shape().line_of(seat.lane) * kPitch + shape().piece_of(seat.lane) * kPieceBytes) {
    const int bytes = kElementBytes * (tile.k_end - last_step_of(tile));
    token_loader_.template load_short<true>(tokens_, bytes);
    // A preshuffled weight is padded with zeros, and a 16-bit one is always preshuffled.
    weight_loader_.template load_short<kElementBytes == 1>(
        weights_[0], p.a_encoding.preshuffled ? round_up(bytes, kPieceBytes) : bytes);
  }

  // When it returns, no wave uses the buffers.
  WF_DEVICE void run(WaveSums<S>& sums) {
    WF_UNROLL
    for (int i = 0; i < kTokenLoads; ++i) deposit(i, buffer(0));
    WF_NO_UNROLL
    while (steps_ >= 2) {
      take_step(sums, 0, true, Products());
      take_step(sums, 1, true, Products());
    }
    if (steps_ == 1) take_step(sums, 0, false, Products());
    isa::barrier();
  }

 private:
  WF_DEVICE static constexpr ScaledShape shape() { return S; }

  static constexpr bool kHasBlocks = S.variant.has_blocks;
  static constexpr int kElementBytes = S.element_bytes();
  static constexpr int kPieceBytes = ScaledShape::kPieceBytes;
  static constexpr int kDepth = S.depth();
  static constexpr int kPieces = S.pieces();
  static constexpr int kAccessLines = S.access_lines();
  static constexpr int kAccessPieces = S.access_pieces();
  static constexpr int kPitch = S.token_pitch();
  static constexpr int kPlaneBytes = S.step_bytes;
  static constexpr int kBufferBytes = S.buffer_bytes();
  static constexpr int kTokensApart = S.threads() / kPieces;
  static constexpr int kWeightLines = S.wave_rows / kAccessLines;
  static constexpr int kDown = WaveSums<S>::kDown;
  static constexpr int kAcross = WaveSums<S>::kAcross;

  // A fragment of tokens takes the slices of a stretch together. With block scales that is a block,
  // so that only one fragment's sums wait for their scales.
  static constexpr int kStretch = kHasBlocks ? S.slices() * kScaleBlock / kDepth : 1;
  static constexpr int kProducts = S.slices() * kAcross;

  // Reads stay dsrd_preload ahead. The loads that are not preloaded share the first half of a step,
  // and the writes end it.
  static constexpr int kProductReads = S.fragment_reads();
  static constexpr int kReads = kProducts * kProductReads;
  static constexpr int kEarlyReads = min(kProductReads + S.dsrd_preload, kReads);
  static constexpr int kTokenLoads = S.token_loads();
  static constexpr int kLoads = S.loads();
  static constexpr int kEarlyLoads = min(S.dvmem_preload, kLoads);
  static constexpr int kProductLoads = ceil_div(kLoads - kEarlyLoads, kProducts / 2);
  static constexpr int kProductWrites = ceil_div(kTokenLoads, kProducts / 2);
  static_assert(kProducts >= 2 && kTokenLoads * kTokensApart == S.variant.tokens);

  using TokenLoader = PieceLoader<kElementBytes, kTokenLoads, kPieces, kPieces>;
  using WeightLoader = PieceLoader<kElementBytes, kWeightLines, kPieces, kAccessPieces>;
  using Weights = WeightLoader::Step;
  using Scales = std::conditional_t<kHasBlocks, BlockScales<S>, NoBlockScales>;
  using Products = std::make_integer_sequence<int, kProducts>;
  using Layout = Fragment<S>;

  WF_DEVICE static int steps_of(const GemmTile& tile) {
    return max<int>(ceil_div<unsigned>(tile.k_end - tile.k_begin, kDepth), 1);
  }
  WF_DEVICE static int last_step_of(const GemmTile& tile) {
    return tile.k_begin + (steps_of(tile) - 1) * kDepth;
  }

  WF_DEVICE static int fragment_of(int product) { return product / kStretch % kAcross; }
  WF_DEVICE static int stretch_of(int product) { return product / (kStretch * kAcross); }
  WF_DEVICE static int slice_of(int product) {
    return stretch_of(product) * kStretch + product % kStretch;
  }

  // What passes from one product of a step to a later one.
  struct Step {
    Fragment<S> tokens[kProducts];
    Fragment<S> weights[kStretch][kDown];
    Scales::Part parts[2];
  };

  // Uses the registers and the buffer of `set`, and if it `loads`, fills the others. After a loop
  // over the products, clang would find the arrays' indices too late to keep them in registers.
  template <int... Product>
  WF_DEVICE void take_step(WaveSums<S>& sums, int set, bool loads,
                           std::integer_sequence<int, Product...> /*products*/) {
    Step step;
    --steps_;
    if (loads) {
      const bool exists = set == 0 || steps_ > 0;
      token_loader_.step_back(exists);
      weight_loader_.step_back(exists);
      scales_.load_previous(exists);
      load<kEarlyLoads>(weights_[1 - set], 0);
    }
    // The loads go first, which also keeps ptxas from putting them off.
    isa::barrier();
    read<kEarlyReads>(step.tokens, buffer(set), 0);
    (take_product(sums, step, set, loads, Product), ...);
    if constexpr (kHasBlocks)
      step.parts[(kProducts / kStretch - 1) % 2].add_to(sums.at[kAcross - 1]);
    isa::keep_order();
  }

  WF_DEVICE void take_product(WaveSums<S>& sums, Step& step, int set, bool loads, int product) {
    const int fragment = fragment_of(product);
    const int slice = product % kStretch;
    isa::keep_order();
    WF_UNROLL
    for (int i = 0; i < kProductWrites; ++i) {
      const int write = kTokenLoads - (kProducts - product) * kProductWrites + i;
      if (loads && write >= 0) deposit(write, buffer(1 - set));
    }
    if (fragment == 0) arrange(step.weights[slice], weights_[set], slice_of(product));
    if constexpr (kHasBlocks) {
      const int index = product / kStretch;
      auto& part = step.parts[index % 2];
      if (slice == 0) scales_.begin(part, buffer(set), stretch_of(product), fragment);
      multiply(part.sums, step.weights[slice], step.tokens[product]);
      // The part before is added only now, so that nothing waits for its instructions.
      isa::keep_order();
      if (slice == 0 && index > 0)
        step.parts[1 - index % 2].add_to(sums.at[fragment_of(product - 1)]);
    } else {
      multiply(sums.at[fragment], step.weights[slice], step.tokens[product]);
    }
    isa::keep_order();
    read<kProductReads>(step.tokens, buffer(set), kEarlyReads + product * kProductReads);
    if (loads) load<kProductLoads>(weights_[1 - set], kEarlyLoads + product * kProductLoads);
  }

  [[nodiscard]] WF_DEVICE int buffer(int set) const { return shared_ + set * kBufferBytes; }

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
        weight_loader_.load(weights, own % kWeightLines,
                            WeightLoader::kPerLine - 1 - own / kWeightLines);
      }
    }
  }

  WF_DEVICE void deposit(int i, int buffer) const {
    WF_UNROLL
    for (int plane = 0; plane < Layout::kPlanes; ++plane) {
      isa::store_shared(buffer + written_ + i * kTokensApart * kPitch + plane * kPlaneBytes,
                        plane_of<S, type_of_b(S.variant.type)>(tokens_.pieces[i][0], plane));
    }
    if (i == kTokenLoads - 1) scales_.deposit(buffer);
  }

  template <int Count>
  WF_DEVICE void read(Fragment<S> (&tokens)[kProducts], int buffer, int first) const {
    WF_UNROLL
    for (int n = 0; n < Count; ++n) {
      const int i = first + n;
      if (i >= kReads) continue;
      const int product = i / kProductReads;
      const int vector = i % kProductReads;
      const int line = fragment_of(product) * ScaledShape::kFragmentLines +
                       vector % Layout::kHalves * kAccessLines;
      const int piece = Layout::access_in(slice_of(product), vector) * kAccessPieces;
      tokens[product].vectors[vector] =
          isa::load_shared<Words<4>>(buffer + read_ + Layout::plane_in(vector) * kPlaneBytes +
                                     line * kPitch + piece * kPieceBytes);
    }
  }

  WF_DEVICE static void arrange(Fragment<S> (&fragments)[kDown], const Weights& weights,
                                int slice) {
    WF_UNROLL
    for (int i = 0; i < kDown * Layout::kVectors; ++i) {
      const int row = i / Layout::kVectors;
      const int vector = i % Layout::kVectors;
      fragments[row].vectors[vector] = plane_of<S, type_of_a(S.variant.type)>(
          weights.pieces[row * Layout::kHalves + vector % Layout::kHalves]
                        [Layout::access_in(slice, vector)],
          Layout::plane_in(vector));
    }
  }

  WF_DEVICE static void multiply(ProductSums<S> (&sums)[kDown], const Fragment<S> (&weights)[kDown],
                                 const Fragment<S>& tokens) {
    WF_UNROLL
    for (int row = 0; row < kDown; ++row) add_product<S>(sums[row], weights[row], tokens);
  }

  int steps_;  // that are still to be taken
  TokenLoader token_loader_;
  WeightLoader weight_loader_;
  Scales scales_;
  int shared_;
  int written_;
  int read_;
  TokenLoader::Step tokens_;
  Weights weights_[2];
};

}  // namespace wavefit::scaled
