// The 4-bit GEMM that needs no matrix instructions. It multiplies in fp32, or by dot2 where
// there is one, and takes any type, shape, stride and alignment.
//
// A warp owns some rows of the weight. Its lanes take neighbouring pieces of K, each as long as 64
// bytes of activations, which are reused for all the warp's rows.
#pragma once

#include "ops/common/device/dequant.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/warp.h"
#include "ops/common/tiles.h"
#include "ops/matmul/gemm4/params.h"
#include "ops/matmul/gemm4/row_phases.h"

namespace wavefit {

// Along x the grid runs over phases, then groups of rows. Along y it strides over the tokens.
template <class T, SimtTile Tile>
class Gemm4Simt {
 public:
  using Params = Gemm4Params;
  static constexpr int kMaxThreads = SimtTile::kThreads;
  static constexpr int kMinResident = Tile.tokens == 1 ? 4 : 3;

  WF_DEVICE static void run(const Params& p) {
    const int base = isa::shared_base();
    const CodeTable table = make_table(p.codebook, base);
    isa::wait_for_earlier_kernels();
    isa::let_next_kernel_start();
    const Dequant dequant(table, p.weight, base);
    isa::barrier();

    const int lane = isa::thread_x() % kWarpSize;
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    const RowPhase phase(p.n, p.k, kChunkElements, p.phases, isa::workgroup_x() % p.phases);
    const int first_row = (isa::workgroup_x() / p.phases * SimtTile::kWarps + warp) * Tile.rows;
    if (first_row >= phase.rows()) return;
    uint32_t first_chunks[Tile.rows];  // rows past the last repeat it
    WF_UNROLL
    for (int r = 0; r < Tile.rows; ++r) {
      first_chunks[r] = phase.first_chunk(min(first_row + r, phase.rows() - 1));
    }
    const bool aligned = p.vector_activations && phase.lead() % kVectorElements<T> == 0 &&
                         is_aligned(p.weight.packed, kPiece / 2);

    WF_NO_UNROLL
    for (int64_t token = int64_t{isa::workgroup_y()} * Tile.tokens; token < p.m;
         token += isa::grid_y() * Tile.tokens) {
      Sums sums = {};
      WF_NO_UNROLL
      for (int k = lane * kPiece; k < phase.lead() + p.k; k += kWarpSize * kPiece) {
        multiply(sums, p, {first_chunks, token, k, k - phase.lead()}, aligned, dequant);
      }
      store(sums, p, phase, first_row, token, lane);
    }
  }

 private:
  static constexpr int kPiece = 4 * kVectorElements<T>;
  static constexpr int kPieceWords = kPiece / 8;
  using Sums = float[Tile.rows][Tile.tokens];
  static_assert(Tile.rows * Tile.tokens <= kWarpSize, "each sum is stored by a lane of its own");

  struct Piece {
    const uint32_t (&first_chunks)[Tile.rows];
    int64_t first_token;
    int position;  // in the weight's rows, counting their lead
    int column;    // in the activations
  };

  WF_DEVICE static const uint8_t* weights_of(const Params& p, const Piece& piece, int row) {
    return p.weight.packed + uint64_t{piece.first_chunks[row]} * kChunkBytes + piece.position / 2;
  }

  WF_DEVICE static const T* activations_of(const Params& p, const Piece& piece, int token) {
    return p.a.at<T>(min(piece.first_token + token, p.m - 1), 0);
  }

  WF_DEVICE static bool uses_dot2() { return sizeof(T) == 2 && isa::has_dot2(); }

  WF_DEVICE static CodeTable make_table(const Codebook& codebook, int address) {
    if constexpr (sizeof(T) == 2) {
      if (uses_dot2()) return CodeTable::rounded<T>(codebook, address);
    }
    return CodeTable(codebook, address);
  }

  // Adds the products of one vector of activations for each token, with each row's weights from
  // element `first` of its word.
  WF_DEVICE static void add_vector(Sums& sums, const Words<4> (&activations)[Tile.tokens],
                                   const uint32_t (&words)[Tile.rows], int first,
                                   const CodeTable& table) {
    WF_UNROLL
    for (int i = 0; i < kVectorElements<T>; ++i) {
      WF_UNROLL
      for (int r = 0; r < Tile.rows; ++r) {
        if constexpr (sizeof(T) == 2) {
          if (uses_dot2()) {
            if (i % 2 == 0) add_pair(sums[r], activations, table.decode_pair(words[r], i), i / 2);
            continue;
          }
        }
        const float weight = table.decode(words[r], first + i);
        WF_UNROLL
        for (int t = 0; t < Tile.tokens; ++t)
          sums[r][t] = isa::fma(weight, element_of<T>(activations[t], i), sums[r][t]);
      }
    }
  }

  WF_DEVICE static void add_pair(float (&sums)[Tile.tokens],
                                 const Words<4> (&activations)[Tile.tokens], uint32_t weights,
                                 int pair) {
    WF_UNROLL
    for (int t = 0; t < Tile.tokens; ++t)
      sums[t] = isa::dot2<T>(weights, activations[t][pair], sums[t]);
  }

  WF_DEVICE static void add_aligned(Sums& sums, const Params& p, const Piece& piece,
                                    const CodeTable& table) {
    Words<kPieceWords> packed[Tile.rows];
    WF_UNROLL
    for (int r = 0; r < Tile.rows; ++r)
      packed[r] = isa::load<Words<kPieceWords>>(weights_of(p, piece, r));
    WF_UNROLL
    for (int first = 0; first < kPiece; first += kVectorElements<T>) {
      Words<4> activations[Tile.tokens];
      WF_UNROLL
      for (int t = 0; t < Tile.tokens; ++t) {
        activations[t] = isa::load<Words<4>>(activations_of(p, piece, t) + piece.column + first);
      }
      uint32_t words[Tile.rows];
      WF_UNROLL
      for (int r = 0; r < Tile.rows; ++r) words[r] = packed[r][first / 8];
      add_vector(sums, activations, words, first % 8, table);
    }
  }

  // The same sums in the same order, from narrow loads that stay within the operands.
  WF_DEVICE static void add_gathered(Sums& sums, const Params& p, const Piece& piece,
                                     const CodeTable& table) {
    WF_NO_UNROLL
    for (int first = 0; first < kPiece; first += kVectorElements<T>) {
      const int column = piece.column + first;
      uint32_t packed[Tile.rows];
      WF_UNROLL
      for (int r = 0; r < Tile.rows; ++r) {
        packed[r] = gather_word(weights_of(p, piece, r) + first / 2, (p.k - column + 1) / 2);
      }
      Words<4> activations[Tile.tokens];
      WF_UNROLL
      for (int t = 0; t < Tile.tokens; ++t) {
        activations[t] = gather_vector(activations_of(p, piece, t), p.a.column_stride, column, p.k);
      }
      add_vector(sums, activations, packed, 0, table);
    }
  }

  WF_DEVICE static void multiply(Sums& sums, const Params& p, const Piece& piece, bool aligned,
                                 const Dequant& dequant) {
    GroupScales::Stored stored[Tile.rows];
    GroupScales::load(stored, p.weight, [&](int r) {
      return piece.first_chunks[r] + (piece.position >> kChunkShift);
    });
    Sums unscaled = {};
    if (aligned && piece.column >= 0 && piece.column + kPiece <= p.k) {
      add_aligned(unscaled, p, piece, dequant.codes);
    } else {
      add_gathered(unscaled, p, piece, dequant.codes);
    }
    float scales[Tile.rows];
    dequant.scales(scales, stored);
    WF_UNROLL
    for (int r = 0; r < Tile.rows; ++r) {
      WF_UNROLL
      for (int t = 0; t < Tile.tokens; ++t)
        sums[r][t] = isa::fma(unscaled[r][t], scales[r], sums[r][t]);
    }
  }

  WF_DEVICE static void store(const Sums& sums, const Params& p, const RowPhase& phase,
                              int first_row, int64_t first_token, int lane) {
    float own = 0.0F;
    WF_UNROLL
    for (int i = 0; i < Tile.rows * Tile.tokens; ++i) {
      const float total = warp_sum(sums[i % Tile.rows][i / Tile.rows]);
      if (lane == i) own = total;
    }
    const int row = first_row + lane % Tile.rows;
    const int64_t token = first_token + lane / Tile.rows;
    if (lane >= Tile.rows * Tile.tokens || row >= phase.rows() || token >= p.m) return;
    const int column = phase.row(row);
    isa::store(p.out.at<T>(token, column),
               round_to<T>(p.epilogue.apply(own, load_bias(p.bias, column))));
  }
};

template <Gemm4Variant V>
using SimtKernel = Gemm4Simt<Storage<V.type>, SimtTile{V.rows, V.tokens}>;

}  // namespace wavefit
