// The 4-bit GEMM that needs no matrix instructions. It multiplies in fp32, or by dot2 where
// there is one, and takes any type, shape, stride and alignment.
//
// A warp owns some rows of the weight. Its lanes take neighbouring ranges of K, each 64 bytes of
// activations, which are reused for all the warp's rows.
#pragma once

#include "ops/common/device/activation.h"
#include "ops/common/device/dequant.h"
#include "ops/common/device/elements.h"
#include "ops/common/device/warp.h"
#include "ops/common/tiles.h"
#include "ops/matmul/gemm4/device/finish.h"

namespace wavefit {

// Along x the grid runs over alignment classes, then row tiles. Along y it strides over the tokens.
template <class T, SimtTile Tile, bool IsMerged>
class Gemm4Simt {
 public:
  using Params = std::conditional_t<IsMerged, Merged<Gemm4Params>, Gemm4Params>;
  static constexpr int kMaxThreads = SimtTile::kThreads;
  static constexpr int kMinResident = Tile.tokens == 1 ? 4 : 3;

  WF_DEVICE static void run(const Params& params) {
    const Params& p = IsMerged ? isa::reread(params) : params;
    const MergedWeight own = weight_of(p);
    const int base = isa::shared_base();
    const CodeTable table = make_table(p.codebook, base);
    isa::pdl_wait();
    isa::pdl_launch_dependents();
    const Dequant dequant(table, own.weight, base);
    [[maybe_unused]] const Dequant up_dequant = dequant_of_up(p, dequant);
    isa::barrier();

    const int lane = isa::thread_x() % kWarpSize;
    const int warp = isa::uniform(isa::thread_x() / kWarpSize);
    const AlignmentClass row_class(own.n, p.k, kChunkElements, p.classes,
                                   isa::workgroup_x() % p.classes);
    const int row_tile = isa::workgroup_x() / p.classes - own.first_tile;
    const int first_row = (row_tile * SimtTile::kWarps + warp) * Tile.rows;
    if (first_row >= row_class.rows()) return;
    uint32_t first_chunks[Tile.rows];  // rows past the last repeat it
    WF_UNROLL
    for (int r = 0; r < Tile.rows; ++r) {
      first_chunks[r] = row_class.first_chunk(min(first_row + r, row_class.rows() - 1));
    }
    const bool aligned = p.vector_activations && row_class.offset() % kVectorElements<T> == 0 &&
                         is_aligned(own.weight.packed, kLaneK / 2);

    WF_NO_UNROLL
    for (int64_t token = int64_t{isa::workgroup_y()} * Tile.tokens; token < p.m;
         token += isa::grid_y() * Tile.tokens) {
      // Lane i gets the result for row i % Tile.rows and token i / Tile.rows.
      const auto dot = [&](const Weight4bit& weight, const Dequant& decode) {
        Accumulators acc = {};
        WF_NO_UNROLL
        for (int k = lane * kLaneK; k < row_class.offset() + p.k; k += kWarpSize * kLaneK) {
          // Beside two weights, the parameters do not all fit in AMD's scalar registers.
          multiply(acc, IsMerged ? isa::reread(p) : p,
                   {weight, first_chunks, token, k, k - row_class.offset()}, aligned, decode);
        }
        return own_sum(acc, lane);
      };
      float sum = dot(own.weight, dequant);
      [[maybe_unused]] float up = 0.0F;
      if constexpr (IsMerged) {
        if (p.gated) up = dot(p.weights[1].weight, up_dequant);
      }
      const int row = first_row + lane % Tile.rows;
      const int64_t own_token = token + lane / Tile.rows;
      if (lane >= Tile.rows * Tile.tokens || row >= row_class.rows() || own_token >= p.m) continue;
      const int column = row_class.row(row);
      float bias = load_bias(own.bias, column);
      if constexpr (IsMerged) {
        if (p.gated) sum = swiglu(sum + bias, up + load_bias(p.weights[1].bias, column));
        if (p.gated) bias = 0.0F;
      }
      finish_column<T>(p, {sum}, bias, own_token, own.first_column + column);
    }
  }

 private:
  static constexpr int kLaneK = 4 * kVectorElements<T>;
  static constexpr int kLaneWords = kLaneK / 8;
  using Accumulators = float[Tile.rows][Tile.tokens];
  static_assert(Tile.rows * Tile.tokens <= kWarpSize, "each result is stored by its own lane");

  WF_DEVICE static MergedWeight weight_of(const Params& p) {
    if constexpr (IsMerged) {
      return p.weights[p.weight_of(isa::workgroup_x())];
    } else {
      return {p.weight, p.bias, p.n, 0, 0};
    }
  }

  WF_DEVICE static Dequant dequant_of_up(const Params& p, const Dequant& gate) {
    if constexpr (IsMerged) {
      if (p.gated) return {gate.codes, p.weights[1].weight, isa::shared_base() + p.up_table};
    }
    return gate;
  }

  struct LaneCoords {
    const Weight4bit& weight;
    const uint32_t (&first_chunks)[Tile.rows];
    int64_t first_token;
    int position;  // in the weight's rows, from the boundary before them
    int column;    // in the activations
  };

  WF_DEVICE static const uint8_t* weights_of(const LaneCoords& coords, int row) {
    return coords.weight.packed + uint64_t{coords.first_chunks[row]} * kChunkBytes +
           coords.position / 2;
  }

  WF_DEVICE static const T* activations_of(const Params& p, const LaneCoords& coords, int token) {
    return p.a.template at<T>(min(coords.first_token + token, p.m - 1), 0);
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
  WF_DEVICE static void add_vector(Accumulators& acc, const Words<4> (&activations)[Tile.tokens],
                                   const uint32_t (&words)[Tile.rows], int first,
                                   const CodeTable& table) {
    WF_UNROLL
    for (int i = 0; i < kVectorElements<T>; ++i) {
      WF_UNROLL
      for (int r = 0; r < Tile.rows; ++r) {
        if constexpr (sizeof(T) == 2) {
          if (uses_dot2()) {
            if (i % 2 == 0) add_pair(acc[r], activations, table.decode_pair(words[r], i), i / 2);
            continue;
          }
        }
        const float weight = table.decode(words[r], first + i);
        WF_UNROLL
        for (int t = 0; t < Tile.tokens; ++t)
          acc[r][t] = isa::fma(weight, element_of<T>(activations[t], i), acc[r][t]);
      }
    }
  }

  WF_DEVICE static void add_pair(float (&acc)[Tile.tokens],
                                 const Words<4> (&activations)[Tile.tokens], uint32_t weights,
                                 int pair) {
    WF_UNROLL
    for (int t = 0; t < Tile.tokens; ++t)
      acc[t] = isa::dot2<T>(weights, activations[t][pair], acc[t]);
  }

  WF_DEVICE static void add_aligned(Accumulators& acc, const Params& p, const LaneCoords& coords,
                                    const CodeTable& table) {
    Words<kLaneWords> packed[Tile.rows];
    WF_UNROLL
    for (int r = 0; r < Tile.rows; ++r)
      packed[r] = isa::load<Words<kLaneWords>>(weights_of(coords, r));
    WF_UNROLL
    for (int first = 0; first < kLaneK; first += kVectorElements<T>) {
      Words<4> activations[Tile.tokens];
      WF_UNROLL
      for (int t = 0; t < Tile.tokens; ++t) {
        activations[t] = isa::load<Words<4>>(activations_of(p, coords, t) + coords.column + first);
      }
      uint32_t words[Tile.rows];
      WF_UNROLL
      for (int r = 0; r < Tile.rows; ++r) words[r] = packed[r][first / 8];
      add_vector(acc, activations, words, first % 8, table);
    }
  }

  // The same arithmetic in the same order, from narrow loads that stay within the operands.
  WF_DEVICE static void add_gathered(Accumulators& acc, const Params& p, const LaneCoords& coords,
                                     const CodeTable& table) {
    WF_NO_UNROLL
    for (int first = 0; first < kLaneK; first += kVectorElements<T>) {
      const int column = coords.column + first;
      uint32_t packed[Tile.rows];
      WF_UNROLL
      for (int r = 0; r < Tile.rows; ++r) {
        packed[r] = gather_word(weights_of(coords, r) + first / 2, (p.k - column + 1) / 2);
      }
      Words<4> activations[Tile.tokens];
      WF_UNROLL
      for (int t = 0; t < Tile.tokens; ++t) {
        activations[t] =
            gather_vector(activations_of(p, coords, t), p.a.column_stride, column, p.k);
      }
      add_vector(acc, activations, packed, 0, table);
    }
  }

  WF_DEVICE static void multiply(Accumulators& acc, const Params& p, const LaneCoords& coords,
                                 bool aligned, const Dequant& dequant) {
    GroupScales::Stored stored[Tile.rows];
    GroupScales::load(stored, coords.weight, [&](int r) {
      return coords.first_chunks[r] + (coords.position >> kChunkShift);
    });
    Accumulators unscaled = {};
    if (aligned && coords.column >= 0 && coords.column + kLaneK <= p.k) {
      add_aligned(unscaled, p, coords, dequant.codes);
    } else {
      add_gathered(unscaled, p, coords, dequant.codes);
    }
    float scales[Tile.rows];
    dequant.scales(scales, stored);
    WF_UNROLL
    for (int r = 0; r < Tile.rows; ++r) {
      WF_UNROLL
      for (int t = 0; t < Tile.tokens; ++t)
        acc[r][t] = isa::fma(unscaled[r][t], scales[r], acc[r][t]);
    }
  }

  WF_DEVICE static float own_sum(const Accumulators& acc, int lane) {
    float own = 0.0F;
    WF_UNROLL
    for (int i = 0; i < Tile.rows * Tile.tokens; ++i) {
      const float sum = warp_sum(acc[i % Tile.rows][i / Tile.rows]);
      if (lane == i) own = sum;
    }
    return own;
  }
};

template <Gemm4Variant V>
using SimtKernel = Gemm4Simt<Storage<V.type>, SimtTile{V.rows, V.tokens}, V.merged>;

}  // namespace wavefit
