// The sums of one pair of fragments, and the matrix instructions that add to them.
#pragma once

#include "isa/isa.h"
#include "ops/matmul/portable/operand_tile.h"

namespace wavefit::portable {

// On AMD.
WF_HOST_DEVICE constexpr MatrixInstruction instruction_for(FragmentShape shape, MatrixType type) {
  return {shape.target.unit, type, shape.lines, matrix_k(shape.target, type) * 16 / shape.lines};
}

// A lane's share of the product of a left fragment and a right one.
template <FragmentShape F, class Sum = float>
class FragmentSums {
 public:
  static constexpr int kCount = F.lines * F.lines / F.lanes();

  // The sums that are neighbours in a row.
  static constexpr int kNeighbours = F.target.has_mma() ? 2 : 1;

  WF_DEVICE Sum operator[](int i) const { return parts_[i / kPartSums][i % kPartSums]; }
  WF_DEVICE Sum& operator[](int i) { return parts_[i / kPartSums][i % kPartSums]; }

  // The lines of the two fragments that sum i belongs to. A lane's part and a sum's part add up.
  WF_DEVICE static constexpr int row_of(unsigned lane, int i) {
    if constexpr (F.target.has_mma()) {
      return lane / 4 + i / 2 % 2 * 8;
    } else {
      return instruction_for(F, MatrixType::kBf16).row_of(lane, i);
    }
  }
  WF_DEVICE static constexpr int column_of(unsigned lane, int i) {
    return F.target.has_mma() ? lane % 4 * 2 + i % 2 + i / 4 * 8 : lane % F.lines;
  }

  template <MatrixType Type, int N>
  WF_DEVICE void add_product(const Words<N>& mma_a, const Words<N>& mma_b) {
    if constexpr (F.target.has_mma() && Type == MatrixType::kInt8) {
      isa::mma_16x8x32(parts_[0], mma_a, mma_b[0], mma_b[1]);
      isa::mma_16x8x32(parts_[1], mma_a, mma_b[2], mma_b[3]);
    } else if constexpr (F.target.has_mma()) {
      using T = std::conditional_t<Type == MatrixType::kBf16, Bf16, Fp16>;
      isa::mma_16x8x16<T>(parts_[0], mma_a, mma_b[0], mma_b[1]);
      isa::mma_16x8x16<T>(parts_[1], mma_a, mma_b[2], mma_b[3]);
    } else {
      constexpr MatrixInstruction kInstruction = instruction_for(F, Type);
      // One read may feed two instructions.
      using Pieces = Vector<Words<kInstruction.words()>, N / kInstruction.words()>;
      const auto a = bit_cast<Pieces>(mma_a);
      const auto b = bit_cast<Pieces>(mma_b);
      WF_UNROLL
      for (int i = 0; i < N / kInstruction.words(); ++i)
        isa::multiply_matrices<kInstruction>(parts_[0], a[i], b[i]);
    }
  }

 private:
  static constexpr int kPartSums = F.target.has_mma() ? 4 : kCount;

  Vector<Sum, kPartSums> parts_[kCount / kPartSums] = {};
};

}  // namespace wavefit::portable
