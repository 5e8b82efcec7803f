// Stores mma.sync's accumulators straight from registers, where they only need rounding.
#pragma once

#include "isa/movmatrix.h"
#include "ops/matmul/common/device/epilogue.h"
#include "ops/matmul/portable/device/fragments.h"

namespace wavefit::portable {

// Neighbouring lanes exchange a pair, so that each quad stores one whole sector of 32 bytes.
template <class T, PortableShape S>
class DirectStore {
 public:
  WF_DEVICE static bool suits(const OutputTile& output) {
    constexpr auto kType = std::is_same_v<T, Bf16> ? FloatType::kBf16 : FloatType::kFp16;
    return output.out.type == kType && output.bias.data == nullptr &&
           output.epilogue.adds_only_bias() && epilogue::is_vectorized(output, output.out);
  }

  WF_DEVICE static void run(const WaveAccumulators<S>& acc, const OutputTile& output,
                            const ThreadCoords& thread, [[maybe_unused]] bool checks) {
    if constexpr (S.variant.checked) {
      if (checks)
        return output.row_major ? store<true, true>(acc, output, thread)
                                : store<false, true>(acc, output, thread);
    }
    output.row_major ? store<true, false>(acc, output, thread)
                     : store<false, false>(acc, output, thread);
  }

 private:
  template <bool RowMajor, bool Checked>
  WF_DEVICE static void store(const WaveAccumulators<S>& acc, const OutputTile& output,
                              const ThreadCoords& thread) {
    constexpr OperandTile kOuter = RowMajor ? S.mma_a() : S.mma_b();
    constexpr OperandTile kInner = RowMajor ? S.mma_b() : S.mma_a();
    const bool odd = thread.lane % 2 != 0;
    const int own_outer =
        kOuter.row_of(RowMajor ? thread.wave_m : thread.wave_n, 0, thread.lane / 4);
    const int own_inner = kInner.row_of(RowMajor ? thread.wave_n : thread.wave_m, 0,
                                        (odd ? 8 : 0) + thread.lane % 4 / 2 * 4);
    char* const first = output.out.at(own_outer, own_inner);
    WF_UNROLL
    for (int i = 0; i < 2 * kOuter.fragments(); ++i) {
      const int outer = kOuter.row_of(0, i / 2, i % 2 * 8);
      WF_UNROLL
      for (int j = 0; j < kInner.fragments(); ++j) {
        const int inner = kInner.row_of(0, j, 0);
        const uint32_t low = pair<RowMajor>(acc, i, 2 * j);
        const uint32_t high = pair<RowMajor>(acc, i, 2 * j + 1);
        const uint32_t other = isa::shuffle_xor(odd ? low : high, 1);
        const Words<2> four = {{odd ? other : low, odd ? high : other}};
        char* const to = first + outer * output.out.outer_stride + inner * sizeof(T);
        epilogue::write<Checked>(
            own_outer + outer < output.outer && own_inner + inner < output.inner, to, four);
      }
    }
  }

  // The lane's two neighbours along `inner`, of one 8 x 8 matrix.
  template <bool RowMajor>
  WF_DEVICE static uint32_t pair(const WaveAccumulators<S>& acc, int outer, int inner) {
    const int row = RowMajor ? outer : inner;
    const int column = RowMajor ? inner : outer;
    const auto& fragment = acc.at[row / 2][column / 2];
    const int first = column % 2 * 4 + row % 2 * 2;
    const uint32_t rounded = isa::round_pair<T>(fragment[first], fragment[first + 1]);
    return RowMajor ? rounded : isa::transpose_matrix(rounded);
  }
};

}  // namespace wavefit::portable
