// A wave's operands and sums in registers, and the instructions that read and multiply them.
#pragma once

#include "isa/isa.h"
#include "layout/portable_gemm.h"

namespace wavefit::portable {

// A wave's fragments of one operand, over one slice.
template <OperandTile O>
class Fragments {
 public:
  static constexpr int kCount = O.fragments();
  static constexpr int kWords = O.fragment.elements() * OperandTile::kElementBytes / 4;

  WF_DEVICE const Words<kWords>& operator[](int which) const { return words_[which]; }

  // The first `Count` of them. `first` is the offset of the lane's first_read().
  template <int Count>
  WF_DEVICE void read(int buffer, int first, int slice) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    const auto address = [&](int which, int element) {
      const Spot spot = {kTile.line_of(0, which, 0),
                         slice * kTile.fragment.depth() + kTile.fragment.depth_of(0, element)};
      return buffer + kLayout.combine(first, kTile.offset(spot));
    };
    if constexpr (O.reader() == Reader::kAcrossFragments) {
      static_assert(Count == kCount);
      WF_UNROLL
      for (int word = 0; word < kWords; ++word) {
        const auto even = isa::load_shared<Words<kCount / 2>>(address(0, 2 * word));
        const auto odd = isa::load_shared<Words<kCount / 2>>(address(0, 2 * word + 1));
        WF_UNROLL
        for (int which = 0; which < kCount; ++which) {
          words_[which][word] =
              isa::permute_bytes(even[which / 2], odd[which / 2], which % 2 == 0 ? 0x5410 : 0x7632);
        }
      }
    } else {
      WF_UNROLL
      for (int which = 0; which < Count; ++which) {
        WF_UNROLL
        for (int word = 0; word < kWords; word += kReadWords) {
          const Words<kReadWords> part = read_part(address(which, 2 * word));
          WF_UNROLL
          for (int i = 0; i < kReadWords; ++i) words_[which][word + i] = part[i];
        }
      }
    }
  }

 private:
  static constexpr int kReadWords = O.read_bytes() / 4;

  WF_DEVICE static Words<kReadWords> read_part(int address) {
    if constexpr (O.reader() == Reader::kMatrices) {
      return O.by_lines ? isa::load_matrices_transposed(address) : isa::load_matrices(address);
    } else if constexpr (O.reader() == Reader::kTransposing) {
      return isa::load_shared_transposed(address);
    } else if constexpr (kReadWords == 2) {
      return isa::load_shared_alone<Words<2>>(address);
    } else {
      return isa::load_shared<Words<4>>(address);
    }
  }

  Words<kWords> words_[kCount] = {};
};

// On AMD.
WF_HOST_DEVICE constexpr MatrixInstruction instruction_for(FragmentShape shape, MatrixType type) {
  if (shape.family == Family::kRdna3) return {MatrixUnit::kRdna3Wmma, type, 16, 16};
  if (shape.family == Family::kRdna4) return {MatrixUnit::kRdna4Wmma, type, 16, 16};
  return {MatrixUnit::kMfma, type, shape.lines,
          shape.depth() / (shape.family == Family::kCdna3 ? 2 : 1)};
}

// A lane's share of the product of a left fragment and a right one.
template <FragmentShape F>
class FragmentSums {
 public:
  static constexpr int kCount = F.lines * F.lines / F.lanes();

  // The sums that are neighbours in a row.
  static constexpr int kNeighbours = F.family == Family::kNvidia ? 2 : 1;

  WF_DEVICE float operator[](int i) const { return parts_[i / kPartSums][i % kPartSums]; }

  // The lines of the two fragments that sum i belongs to. A lane's part and a sum's part add up.
  WF_DEVICE static constexpr int row_of(unsigned lane, int i) {
    if constexpr (F.family == Family::kNvidia) {
      return lane / 4 + i / 2 % 2 * 8;
    } else {
      return instruction_for(F, MatrixType::kBf16).row_of(lane, i);
    }
  }
  WF_DEVICE static constexpr int column_of(unsigned lane, int i) {
    return F.family == Family::kNvidia ? lane % 4 * 2 + i % 2 + i / 4 * 8 : lane % F.lines;
  }

  template <class T, int N>
  WF_DEVICE void add_product(const Words<N>& left, const Words<N>& right) {
    if constexpr (F.family == Family::kNvidia) {
      isa::mma_16x8x16<T>(parts_[0], left, right[0], right[1]);
      isa::mma_16x8x16<T>(parts_[1], left, right[2], right[3]);
    } else {
      constexpr MatrixInstruction kInstruction =
          instruction_for(F, std::is_same_v<T, Bf16> ? MatrixType::kBf16 : MatrixType::kFp16);
      // On gfx942 one read feeds two instructions.
      using Pieces = Vector<Words<kInstruction.words()>, N / kInstruction.words()>;
      const auto a = bit_cast<Pieces>(left);
      const auto b = bit_cast<Pieces>(right);
      WF_UNROLL
      for (int i = 0; i < N / kInstruction.words(); ++i)
        isa::multiply_matrices<kInstruction>(parts_[0], a[i], b[i]);
    }
  }

 private:
  static constexpr int kPartSums = F.family == Family::kNvidia ? 4 : kCount;

  Vector<float, kPartSums> parts_[kCount / kPartSums] = {};
};

template <PortableShape S>
struct WaveSums {
  FragmentSums<S.fragment> at[S.left().fragments()][S.right().fragments()];
};

// A thread's place in its workgroup.
struct Seat {
  int thread;
  int lane;
  int wave;
  int down;  // of its wave among the others
  int across;
};

template <PortableShape S>
WF_DEVICE Seat take_seat() {
  constexpr unsigned kLanes = S.fragment.lanes();
  constexpr unsigned kThreads = S.threads();
  const unsigned thread = static_cast<unsigned>(isa::opaque(isa::thread_x())) % kThreads;
  const unsigned wave = isa::wave_uniform(static_cast<int>(thread / kLanes));
  return {static_cast<int>(thread), static_cast<int>(thread % kLanes), static_cast<int>(wave),
          static_cast<int>(wave / S.waves_across % S.waves_down),
          static_cast<int>(wave % S.waves_across)};
}

}  // namespace wavefit::portable
