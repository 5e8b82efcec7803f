// Takes a tile's sums through shared memory to the epilogue, with their scales and bias.
#pragma once

#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/portable/device/scaled/fragments.h"

namespace wavefit::scaled {

// The scales and the bias wait in shared memory, so that the loop that stores waits for no load.
template <ScaledShape S>
class Finisher {
 public:
  // The workgroup passes a barrier between this and finish(). A scaled product's bias is the same
  // for all tokens.
  WF_DEVICE static void prepare(const GemmParams& p, const GemmTile& tile, int thread, int shared) {
    if (thread >= kRows) return;
    const Matmul& matmul = p.matmul;
    const int row = tile.row + min(thread, tile.rows - 1);
    if constexpr (kScalesLines) {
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
      const TileView lines = tile_view(matmul.bias, matmul.bias_type, tile, true);
      bias = load_bias({lines.at(row - tile.row, 0), 0, lines.type}, 0);
    }
    isa::store_shared(shared + kRowBias + 4 * thread, bias);
  }

  // No wave may still use the buffers. When it returns, none does.
  WF_DEVICE static void finish(const WaveSums<S>& sums, const GemmParams& p, const GemmTile& tile,
                               int shared) {
    const Seat seat = take_seat<S>();
    OutputTile output = output_of(p, p.matmul, tile);
    output.bias.data = nullptr;
    WF_NO_UNROLL
    for (int first = 0; first < tile.columns; first += kStaged) {
      stage(sums, seat, first, shared);
      isa::barrier();
      WF_NO_UNROLL
      for (int run = seat.thread; run < kRows * kStaged / kFloat4Size; run += kThreads)
        finish_run(output, tile.partial != GemmTile::kWhole, run, first, shared);
      isa::barrier();
    }
  }

 private:
  using Sums = WaveSums<S>::Sums;
  static constexpr bool kScalesLines = S.element_bytes() == 1 && !S.variant.has_blocks;
  static constexpr bool kIntegers = kScalesLines && S.variant.type == MatrixType::kInt8;
  static constexpr int kThreads = S.threads();
  static constexpr int kRows = S.rows();
  static constexpr int kTokens = S.variant.tokens;
  static constexpr int kStaged = S.staged_tokens();
  static constexpr int kPitch = S.staged_pitch();
  static constexpr int kRowScales = S.row_scales();
  static constexpr int kRowBias = S.row_bias();
  static constexpr int kTokenScales = S.token_scales();
  static_assert(kTokens <= kRows && kRows <= kThreads);

  // Writes the bits of the sums whose tokens lie in the pass that starts at `first`.
  WF_DEVICE static void stage(const WaveSums<S>& sums, const Seat& seat, int first, int shared) {
    constexpr ScaledShape kShape = S;
    constexpr int kLines = ScaledShape::kFragmentLines;
    constexpr int kWidth = S.target.has_mma() ? 1 : kFloat4Size;  // neighbouring rows
    const auto offset = [&](int lane, int i) {
      return Sums::column_of(lane, i) * kPitch + 4 * kShape.row_for(Sums::row_of(lane, i));
    };
    const int own = shared + 4 * seat.first_row + offset(seat.lane, 0);
    WF_UNROLL
    for (int token = 0; token < kTokens; token += kLines) {
      if (token / kStaged * kStaged != first) continue;
      WF_UNROLL
      for (int row = 0; row < WaveSums<S>::kDown; ++row) {
        WF_UNROLL
        for (int i = 0; i < Sums::kCount; i += kWidth) {
          Words<kWidth> bits;
          WF_UNROLL
          for (int j = 0; j < kWidth; ++j)
            bits[j] = bit_cast<uint32_t>(sums.at[token / kLines][row][i + j]);
          isa::store_shared(own + token % kStaged * kPitch + 4 * row * kLines + offset(0, i), bits);
        }
      }
    }
  }

  // Four floats that are neighbours if `together`, or else `stride` bytes apart.
  WF_DEVICE static Float4 read_run(int address, bool together, int stride) {
    if (together) return isa::load_shared<Float4>(address);
    Float4 run;
    WF_UNROLL
    for (int i = 0; i < kFloat4Size; ++i) run[i] = isa::load_shared<float>(address + i * stride);
    return run;
  }

  // A run goes down the rows, unless the caller's output is transposed.
  WF_DEVICE static void finish_run(const OutputTile& output, bool is_part, unsigned index,
                                   int first, int shared) {
    const bool down = !output.row_major;
    const unsigned start = index * kFloat4Size;
    const int row = static_cast<int>(down ? start % kRows : start / kStaged);
    // The tokens that one wave reads are eight apart, which keeps them off each other's banks.
    const int staged =
        static_cast<int>(down ? exchange_bits(start / kRows, 0, 3) : start % kStaged);
    const int token = first + staged;
    const epilogue::VectorCoords place = {down ? token : row, down ? row : token, 0};
    if (place.outer >= output.outer || place.inner >= output.inner) return;
    Float4 run[1] = {read_run(shared + staged * kPitch + 4 * row, down, kPitch)};
    // The parts of an integer sum stay exact until they are joined.
    if (!kIntegers || !is_part) {
      if constexpr (kScalesLines) {
        constexpr float kFactor = widening_factor(S);
        const Float4 of_rows = read_run(shared + kRowScales + 4 * row, down, 0);
        const Float4 of_tokens = read_run(shared + kTokenScales + 4 * token, !down, 0);
        WF_UNROLL
        for (int i = 0; i < kFloat4Size; ++i) {
          float& sum = run[0][i];
          sum = Epilogue::scale(
              kIntegers ? static_cast<float>(bit_cast<int32_t>(sum)) : sum * kFactor, of_rows[i],
              of_tokens[i]);
        }
      }
      const Float4 bias = read_run(shared + kRowBias + 4 * row, down, 0);
      WF_UNROLL
      for (int i = 0; i < kFloat4Size; ++i) run[0][i] += bias[i];
    }
    finish_vectors<true>(run, output, place);
  }
};

}  // namespace wavefit::scaled
