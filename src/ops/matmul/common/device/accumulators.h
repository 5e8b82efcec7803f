// The accumulators of one pair of fragments, and the MMAs that add to them.
#pragma once

#include "isa/fp8_mma.h"
#include "ops/matmul/common/fragment_shape.h"

namespace wavefit {

// On AMD.
WF_HOST_DEVICE constexpr MatrixInstruction instruction_for(FragmentShape shape, MatrixType type) {
  return {shape.target.unit, type, shape.rows, matrix_k(shape.target, type) * 16 / shape.rows};
}

// A lane's share of an A fragment times a B fragment.
template <FragmentShape F, class T = float>
class FragmentAccumulators {
 public:
  static constexpr int kCount = F.rows * F.rows / F.lanes();

  // Accumulators that are adjacent in a row.
  static constexpr int kAdjacent = F.target.has_mma() ? 2 : 1;

  WF_DEVICE T operator[](int i) const { return acc_[i / kPerMma][i % kPerMma]; }
  WF_DEVICE T& operator[](int i) { return acc_[i / kPerMma][i % kPerMma]; }

  // Where accumulator i lies. Its row and column are a lane's term plus i's.
  WF_DEVICE static constexpr int row_of(unsigned lane, int i) {
    if constexpr (F.target.has_mma()) {
      return lane / 4 + i / 2 % 2 * 8;
    } else {
      return instruction_for(F, MatrixType::kBf16).row_of(lane, i);
    }
  }
  WF_DEVICE static constexpr int column_of(unsigned lane, int i) {
    return F.target.has_mma() ? lane % 4 * 2 + i % 2 + i / 4 * 8 : lane % F.rows;
  }

  template <MatrixType Type, int N>
  WF_DEVICE void mma(const Words<N>& mma_a, const Words<N>& mma_b) {
    if constexpr (F.target.has_mma() && size_of(Type) == 1) {
      isa::mma_16x8x32(acc_[0], mma_a, mma_b[0], mma_b[1]);
      isa::mma_16x8x32(acc_[1], mma_a, mma_b[2], mma_b[3]);
    } else if constexpr (F.target.has_mma()) {
      mma_half<Type>(0, mma_a, mma_b);
      mma_half<Type>(1, mma_a, mma_b);
    } else {
      constexpr MatrixInstruction kInstruction = instruction_for(F, Type);
      // One read may serve two MMAs.
      using Operands = Vector<Words<kInstruction.words()>, N / kInstruction.words()>;
      const auto a = bit_cast<Operands>(mma_a);
      const auto b = bit_cast<Operands>(mma_b);
      WF_UNROLL
      for (int i = 0; i < N / kInstruction.words(); ++i)
        isa::multiply_matrices<kInstruction>(acc_[0], a[i], b[i]);
    }
  }

  // On NVIDIA, the one mma.sync for eight of the columns.
  template <MatrixType Type>
  WF_DEVICE void mma_half(int half, const Words<4>& mma_a, const Words<4>& mma_b) {
    using Element = std::conditional_t<Type == MatrixType::kBf16, Bf16, Fp16>;
    isa::mma_16x8x16<Element>(acc_[half], mma_a, mma_b[2 * half], mma_b[2 * half + 1]);
  }

 private:
  static constexpr int kPerMma = F.target.has_mma() ? 4 : kCount;

  Vector<T, kPerMma> acc_[kCount / kPerMma] = {};
};

}  // namespace wavefit
