// Stages a tile's accumulators in shared memory, and stores them with their scales and bias.
#pragma once

#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/portable/device/scaled/fragments.h"

namespace wavefit::scaled {

// The scales and the bias wait in shared memory, so that the loop that stores waits for no load.
template <ScaledShape S>
class TileEpilogue {
 public:
  // The workgroup passes a barrier between this and finish(). All tokens have the same bias.
  WF_DEVICE static void prepare(const GemmParams& p, const GemmTile& tile, int thread, int shared) {
    if (thread >= kRows) return;
    const Matmul& matmul = p.matmul;
    const int row = tile.row + min(thread, tile.rows - 1);
    if constexpr (kHasRowScales) {
      // Past the last group the result is zero, whatever the scales are.
      const int token = tile.column + min(thread, tile.columns - 1);
      const auto of_row = isa::load_if<float>(tile.biased, p.a_encoding.scale(tile.batch, row, 0));
      const auto of_token =
          isa::load_if<float>(tile.biased, p.b_encoding.scale(tile.batch, token, 0));
      isa::store_shared(shared + kRowScales + 4 * thread, of_row);
      if (thread < kTokens) isa::store_shared(shared + kTokenScales + 4 * thread, of_token);
    }
    float bias = 0;
    if (matmul.bias.data != nullptr && tile.biased && tile.partial == GemmTile::kWhole) {
      const TileView view = tile_view(matmul.bias, matmul.bias_type, tile, true);
      bias = load_bias({view.at(row - tile.row, 0), 0, view.type}, 0);
    }
    isa::store_shared(shared + kRowBias + 4 * thread, bias);
  }

  // No wave may still be using the stages. On return, none is.
  WF_DEVICE static void finish(const WaveAccumulators<S>& acc, const GemmParams& p,
                               const GemmTile& tile, int shared) {
    const ThreadCoords thread = thread_coords<S>();
    OutputTile output = output_of(p, p.matmul, tile);
    output.bias.data = nullptr;
    WF_NO_UNROLL
    for (int first = 0; first < tile.columns; first += kStaged) {
      stage_accumulators(acc, thread, first, shared);
      isa::barrier();
      WF_NO_UNROLL
      for (int vector = thread.index; vector < kRows * kStaged / kFloat4Size; vector += kThreads)
        finish_vector(output, tile.partial != GemmTile::kWhole, vector, first, shared);
      isa::barrier();
    }
  }

 private:
  using Acc = WaveAccumulators<S>::Acc;
  static constexpr bool kHasRowScales = S.element_bytes() == 1 && !S.variant.has_blocks;
  static constexpr bool kIntegers = kHasRowScales && S.variant.type == MatrixType::kInt8;
  static constexpr int kThreads = S.threads();
  static constexpr int kRows = S.rows();
  static constexpr int kTokens = S.variant.tokens;
  static constexpr int kStaged = S.staged_tokens();
  static constexpr int kPitch = S.staged_pitch();
  static constexpr int kRowScales = S.row_scales();
  static constexpr int kRowBias = S.row_bias();
  static constexpr int kTokenScales = S.token_scales();
  static_assert(kTokens <= kRows && kRows <= kThreads);

  // Writes the raw accumulators of the tokens in the pass that starts at `first`.
  WF_DEVICE static void stage_accumulators(const WaveAccumulators<S>& acc,
                                           const ThreadCoords& thread, int first, int shared) {
    constexpr ScaledShape kShape = S;
    constexpr int kFragmentRows = ScaledShape::kFragmentRows;
    constexpr int kWidth = S.target.has_mma() ? 1 : kFloat4Size;  // neighbouring rows
    const auto offset = [&](int lane, int i) {
      return Acc::column_of(lane, i) * kPitch + 4 * kShape.weight_row(Acc::row_of(lane, i));
    };
    const int own = shared + 4 * thread.first_row + offset(thread.lane, 0);
    WF_UNROLL
    for (int token = 0; token < kTokens; token += kFragmentRows) {
      if (token / kStaged * kStaged != first) continue;
      WF_UNROLL
      for (int row = 0; row < WaveAccumulators<S>::kFragmentsM; ++row) {
        WF_UNROLL
        for (int i = 0; i < Acc::kCount; i += kWidth) {
          Words<kWidth> bits;
          WF_UNROLL
          for (int j = 0; j < kWidth; ++j)
            bits[j] = bit_cast<uint32_t>(acc.at[token / kFragmentRows][row][i + j]);
          isa::store_shared(own + token % kStaged * kPitch + 4 * row * kFragmentRows + offset(0, i),
                            bits);
        }
      }
    }
  }

  // Four floats that are neighbours if `together`, or else `stride` bytes apart.
  WF_DEVICE static Float4 read_vector(int address, bool together, int stride) {
    if (together) return isa::load_shared<Float4>(address);
    Float4 vector;
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; ++i) vector[i] = isa::load_shared<float>(address + i * stride);
    return vector;
  }

  // A vector goes down the rows, unless the caller's output is transposed.
  WF_DEVICE static void finish_vector(const OutputTile& output, bool is_partial, unsigned index,
                                      int first, int shared) {
    const bool down = !output.row_major;
    const unsigned start = index * kFloat4Size;
    const int row = static_cast<int>(down ? start % kRows : start / kStaged);
    // The tokens that one wave reads are eight apart, which avoids bank conflicts.
    const int staged =
        static_cast<int>(down ? exchange_bits(start / kRows, 0, 3) : start % kStaged);
    const int token = first + staged;
    const epilogue::VectorCoords coords = {down ? token : row, down ? row : token, 0};
    if (coords.outer >= output.outer || coords.inner >= output.inner) return;
    Float4 vector[1] = {read_vector(shared + staged * kPitch + 4 * row, down, kPitch)};
    // Integer partials stay exact until the split-K reduction.
    if (!kIntegers || !is_partial) {
      if constexpr (kHasRowScales) {
        constexpr float kFactor = widening_factor(S);
        const Float4 of_rows = read_vector(shared + kRowScales + 4 * row, down, 0);
        const Float4 of_tokens = read_vector(shared + kTokenScales + 4 * token, !down, 0);
        WF_UNROLL
        for (int i = 0; i < kFloat4Size; ++i) {
          float& value = vector[0][i];
          value = Epilogue::scale(
              kIntegers ? static_cast<float>(bit_cast<int32_t>(value)) : value * kFactor,
              of_rows[i], of_tokens[i]);
        }
      }
      const Float4 bias = read_vector(shared + kRowBias + 4 * row, down, 0);
      WF_UNROLL
      for (int i = 0; i < kFloat4Size; ++i) vector[0][i] += bias[i];
    }
    finish_vectors<true>(vector, output, coords);
  }
};

}  // namespace wavefit::scaled
