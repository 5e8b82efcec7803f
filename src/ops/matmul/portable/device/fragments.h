// A wave's fragments and accumulators, and the reads from shared memory.
#pragma once

#include "ops/matmul/common/device/accumulators.h"
#include "ops/matmul/portable/config.h"

namespace wavefit::portable {

// A wave's fragments of one operand, over one K step.
template <OperandTile O>
class Fragments {
 public:
  static constexpr int kCount = O.fragments();
  static constexpr int kWords = O.fragment.elements() * OperandTile::kElementBytes / 4;

  WF_DEVICE const Words<kWords>& operator[](int which) const { return words_[which]; }

  // The first `Count` of them. `first` is the offset of the lane's first_read().
  template <int Count>
  WF_DEVICE void read(int stage, int first, int k_step) {
    constexpr OperandTile kTile = O;
    constexpr SharedTile kLayout = O.layout();
    const auto address = [&](int which, int element) {
      const MatrixCoords coords = {kTile.row_of(0, which, 0),
                                   k_step * kTile.fragment.k() + kTile.fragment.k_of(0, element)};
      return stage + kLayout.combine(first, kTile.offset(coords));
    };
    if constexpr (O.read_path() == ReadPath::kPermuting) {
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
          const Words<kReadWords> words = read_words(address(which, 2 * word));
          WF_UNROLL
          for (int i = 0; i < kReadWords; ++i) words_[which][word + i] = words[i];
        }
      }
    }
  }

 private:
  static constexpr int kReadWords = O.read_bytes() / 4;

  WF_DEVICE static Words<kReadWords> read_words(int address) {
    if constexpr (O.read_path() == ReadPath::kLdmatrix) {
      return O.mn_major ? isa::load_matrices_transposed(address) : isa::load_matrices(address);
    } else if constexpr (O.read_path() == ReadPath::kTransposing) {
      return isa::load_shared_transposed(address);
    } else if constexpr (kReadWords == 2) {
      return isa::load_shared_alone<Words<2>>(address);
    } else {
      return isa::load_shared<Words<4>>(address);
    }
  }

  Words<kWords> words_[kCount] = {};
};

template <PortableShape S>
struct WaveAccumulators {
  FragmentAccumulators<S.fragment> at[S.mma_a().fragments()][S.mma_b().fragments()];
};

struct ThreadCoords {
  int index;
  int lane;
  int wave;
  int wave_m;
  int wave_n;
};

template <PortableShape S>
WF_DEVICE ThreadCoords thread_coords() {
  constexpr unsigned kLanes = S.fragment.lanes();
  constexpr unsigned kThreads = S.threads();
  const unsigned thread = static_cast<unsigned>(isa::opaque(isa::thread_x())) % kThreads;
  const unsigned wave = isa::wave_uniform(static_cast<int>(thread / kLanes));
  return {static_cast<int>(thread), static_cast<int>(thread % kLanes), static_cast<int>(wave),
          static_cast<int>(wave / S.waves_n % S.waves_m), static_cast<int>(wave % S.waves_n)};
}

}  // namespace wavefit::portable
